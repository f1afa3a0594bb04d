import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torchattacks
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from red import attacks, models
from red.attacks.checks import stabilize_model
from red.attacks.iterative import run_pgd_or_square
from red.attacks.search import Search
from red.config.settings import AttackConfig
from red.data.images import open_image
from red.data.preprocessing import stack
from red.files.listing import find_images

EPS = 4 / 255
ATTACKS = {
    "fgsm": attacks.fgsm,
    "pgd": attacks.pgd,
    "apgd": partial(attacks.apgd, steps=10),
    "square": partial(attacks.square, queries=20),
}


def make_linear_problem(logit_scale=1):
    """Return a linear model, 200 images, its predictions, and the exact set that is robust at EPS."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    x = 0.25 + torch.rand(200, 3, 4, 4) / 2
    with torch.no_grad():
        model[1].bias -= model(x).mean(0)
        y = model(x).argmax(1)
        margins = model(x).diff().abs()[:, 0]
        expected = margins > EPS * model[1].weight.diff(dim=0).abs().sum()
        for parameter in model.parameters():
            parameter *= logit_scale
    assert 0.2 < expected.float().mean() < 0.8
    return model, x, y, expected


@pytest.fixture(scope="module", params=[2, 3], ids=["two classes", "three classes"])
def cnn_problem(request, faces, checkpoint):
    """A CNN, images, its predictions, and an epsilon at which about half of them are robust."""
    torch.manual_seed(0)
    model = models.load(checkpoint)
    x = stack([open_image(path) for path in find_images(faces / "fake")[:24]], 32)
    if request.param == 3:
        model.head = nn.Linear(model.width, 3)
        model.head.bias.data -= model(x).mean(0).detach()
    y = model(x).argmax(1)
    sweep = attacks.sweep_epsilons(model, x, y, [2.0**-exponent for exponent in range(4, 12)], steps=5)
    robust_accuracy = {eps: (predictions == y).float().mean() for eps, predictions in sweep.items()}
    return model, x, y, min(sorted(sweep, reverse=True), key=lambda eps: abs(robust_accuracy[eps] - 0.5))


@pytest.mark.parametrize("logit_scale", [1, 10_000])
def test_attacks_find_the_exact_robust_set_of_a_linear_model(logit_scale):
    model, x, y, expected = make_linear_problem(logit_scale)
    assert torch.equal(attacks.survives(model, x, y, EPS, EPS / 4), expected)
    assert torch.equal(attacks.sweep_epsilons(model, x, y, [EPS / 2, EPS])[EPS] == y, expected)
    for attack in (attacks.fgsm, attacks.pgd, attacks.apgd, attacks.square):
        assert torch.equal(model(attack(model, x, y, EPS)).argmax(1) == y, expected), attack


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_context_does_not_weaken_an_attack(context):
    model, x, y, expected = make_linear_problem()
    with context():
        x = x.clone()
        y = y.clone()
        is_robust = attacks.survives(model, x, y, EPS, EPS / 4)
        adv = attacks.fgsm(model, x, y, EPS)
    assert torch.equal(is_robust, expected)
    assert torch.equal(model(adv.clone()).argmax(1) == y, expected)


def test_a_misclassified_clean_image_is_not_robust():
    model, x, y, _ = make_linear_problem()
    assert not attacks.survives(model, x, 1 - y, EPS, 0, steps=0).any()


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_stays_within_epsilon_and_preserves_the_model_state(name):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)
    )
    model[2].eval()
    initial_state = copy.deepcopy(model.state_dict())
    x = torch.rand(4, 3, 8, 8).round()
    y = torch.arange(4) % 2
    adv = ATTACKS[name](model, x, y, eps=EPS)
    assert 0 < (adv - x).abs().max() <= EPS + 1e-7
    assert 0 <= adv.min() <= adv.max() <= 1
    assert not adv.requires_grad
    assert torch.equal(ATTACKS[name](model, x, y, eps=0), x)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert all(torch.equal(value, initial_state[key]) for key, value in model.state_dict().items())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


# APGD and Square are random, so they get a tolerance of a few images.
@pytest.mark.parametrize("name, tolerance", [("fgsm", 0), ("pgd", 0), ("apgd", 1), ("square", 3)])
def test_an_attack_is_no_weaker_than_torchattacks(name, tolerance, cnn_problem):
    model, x, y, eps = cnn_problem
    torch.manual_seed(0)
    if name == "fgsm":
        adv = attacks.fgsm(model, x, y, eps)
        reference_attack = torchattacks.FGSM(model, eps)
    elif name == "pgd":
        adv = attacks.pgd(model, x, y, eps, eps / 4, random_start=False)
        reference_attack = torchattacks.PGD(model, eps, eps / 4, 10, random_start=False)
    elif name == "apgd":
        adv = attacks.apgd(model, x, y, eps, 20)
        reference_attack = torchattacks.APGD(model, eps=eps, steps=20)
    else:
        adv = attacks.square(model, x, y, 3 * eps, 100)
        reference_attack = torchattacks.Square(model, eps=3 * eps, n_queries=100)
    robust_count = (model(adv).argmax(1) == y).sum()
    reference_count = (model(reference_attack(x, y)).argmax(1) == y).sum()
    assert robust_count <= reference_count + tolerance
    assert reference_count < len(x)


@pytest.mark.parametrize("pixel_eps", [0.5, 1.6])
def test_quantization_stays_within_epsilon(pixel_eps):
    x = torch.arange(96).view(2, 3, 4, 4) / 255
    pixels = attacks.quantize_adversarial((x + pixel_eps / 255).clamp(0, 1), x, pixel_eps / 255)
    assert (pixels.permute(0, 3, 1, 2) - 255 * x).round().abs().max() == int(pixel_eps)


@pytest.mark.parametrize("attack", [*ATTACKS.values(), attacks.survives])
def test_the_wrong_scale_is_rejected(attack):
    model, x, y, _ = make_linear_problem()
    single_logit_model = nn.Sequential(nn.Flatten(), nn.Linear(48, 1))
    for arguments, eps, message in [
        ((model, 255 * x, y), 0, "Divide by 255"),
        ((model, (x - 0.5) / 0.2, y), EPS, "normalise inside the model"),
        ((model, (255 * x).byte(), y), EPS, "must be floats"),
        ((single_logit_model, x, 0 * y), EPS, "a logit for each class"),
        ((model, x, y), 8, "not 8"),
        ((model, x, y), 8 / 255 / 255, "tiny_eps"),
    ]:
        with pytest.raises(ValueError, match=message):
            attack(*arguments, eps=eps)
    assert len(attack(model, x, y, eps=8 / 255 / 255, tiny_eps=True)) == len(x)


class Transformed(nn.Module):
    """`model` applied to `transform(x)`."""

    def __init__(self, model, transform):
        super().__init__()
        self.model = model
        self.transform = transform

    def forward(self, x):
        return self.model(self.transform(x))


GRADIENT_ATTACKS = {
    "fgsm": attacks.fgsm,
    "pgd": attacks.pgd,
    "apgd": attacks.apgd,
    "deepfool": attacks.deepfool,
    "survives": attacks.survives,
    "sweep": lambda model, x, y: attacks.sweep_epsilons(model, x, y, [EPS]),
}
BROKEN_GRADIENTS = {
    "nan": lambda x: x + (0 * x).sqrt(),
    "zero": lambda x: x.detach() + 0 * x,
    "random": lambda x: x + 30 * torch.randn_like(x) * (x - x.detach()),
    "shattered": lambda x: x + 1e-4 * (1e7 * x).sin(),
}


@pytest.mark.parametrize("name", GRADIENT_ATTACKS)
def test_a_missing_gradient_raises_an_error_that_names_square(name):
    model, x, y, _ = make_linear_problem()
    without_graph = copy.deepcopy(model)
    without_graph.forward = torch.no_grad()(without_graph.forward)
    for broken_model in (without_graph, Transformed(model, torch.Tensor.detach)):
        with pytest.raises(ValueError, match=r"needs gradients.*red\.attacks\.square"):
            GRADIENT_ATTACKS[name](broken_model, x, y)


@pytest.mark.parametrize("name", BROKEN_GRADIENTS)
def test_a_broken_gradient_is_not_counted_as_robustness(name):
    model, x, y, expected = make_linear_problem()
    is_robust = attacks.survives(Transformed(model, BROKEN_GRADIENTS[name]), x[:40], y[:40], EPS)
    assert (is_robust != expected[:40]).sum() <= 2


@pytest.mark.parametrize("attack", [attacks.fgsm, attacks.deepfool])
@pytest.mark.parametrize("name, message", [("nan", "NaN"), ("zero", "zero")])
def test_attacks_without_a_fallback_reject_invalid_gradients(attack, name, message):
    model, x, y, _ = make_linear_problem()
    with pytest.raises(ValueError, match=f"they are {message}"):
        attack(Transformed(model, BROKEN_GRADIENTS[name]), x, y)


def test_working_gradients_need_no_fallback():
    model, x, y, _ = make_linear_problem()
    assert not run_pgd_or_square(Search(model, x, y, EPS), EPS / 4, 10, 1).has_failed_gradient.any()


def test_a_random_model_is_averaged():
    model, x, _, _ = make_linear_problem()
    noisy_model = Transformed(model, lambda x: x + 0.1 * torch.randn_like(x))
    stabilized = stabilize_model(noisy_model, x)
    assert stabilized.is_random
    assert not stabilized.is_batch_dependent
    assert (stabilized(x) - model(x)).std() < (noisy_model(x) - model(x)).std() / 3
    x.requires_grad_()
    expected = torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(stabilized(x).sum(), x), expected)


def test_a_batch_dependent_model_is_attacked_one_image_at_a_time():
    model, x, y, _ = make_linear_problem()
    centered_model = Transformed(model, lambda x: x - x.mean(0) + 0.5)
    expected = centered_model(x[:1]).argmax(1) == y[:16]
    assert torch.equal(attacks.survives(centered_model, x[:16], y[:16], 0), expected)


@pytest.mark.parametrize("name", ["pgd", "apgd", "square", "certify"])
def test_random_samples_do_not_depend_on_the_batch(name):
    model, x, y, _ = make_linear_problem()

    def run_attack(images, labels):
        torch.manual_seed(1)
        return {
            "pgd": lambda: attacks.pgd(model, images, labels, EPS, EPS / 100, steps=1),
            "apgd": lambda: attacks.apgd(model, images, labels, EPS, steps=0),
            "square": lambda: attacks.square(model, images, labels, EPS, queries=5),
            "certify": lambda: attacks.certify(model, images, 0.02, samples=100)[1],
        }[name]()

    expected = run_attack(x[:6], y[:6])
    torch.testing.assert_close(torch.cat([run_attack(x[:1], y[:1]), run_attack(x[1:6], y[1:6])]), expected)
    assert len(expected.unique(dim=0)) > 1


@pytest.mark.parametrize(
    "overrides, expected",
    [
        ({}, 2),
        ({"eps": 1}, 1),
        ({"eps": 16}, 4),
        ({"eval_pgd_steps": 5}, 4),
        ({"alpha": 0.5}, 0.5),
        ({"eps": 16, "alpha": 2}, 2),
        ({"eps": 1, "alpha": 3}, 3),
    ],
)
def test_an_explicit_alpha_is_the_step_size(overrides, expected):
    assert 255 * attacks.get_step_size(AttackConfig(**overrides)) == pytest.approx(expected)


@mock.patch("red.attacks.fallback.SQUARE_QUERIES", 10)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from([*ATTACKS, "pgd_l2"]),
    eps=st.floats(0, 1),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 6)),
    contrast=st.sampled_from([0, 1, 100]),
    gradient=st.sampled_from(["working", "nan", "zero"]),
    seed=st.integers(0, 1000),
)
def test_every_attack_stays_within_epsilon_and_the_pixel_range(name, eps, shape, contrast, gradient, seed):
    torch.manual_seed(seed)
    image_count, height, width = shape
    x = (0.5 + contrast * (torch.rand(image_count, 3, height, width) - 0.5)).clamp(0, 1)
    y = torch.randint(3, (image_count,))
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * height * width, 3))
    if gradient != "working" and name != "fgsm":
        model = Transformed(model, BROKEN_GRADIENTS[gradient])
    if name == "pgd_l2":
        adv = attacks.pgd(model, x, y, eps, tiny_eps=True, norm="l2")
    else:
        adv = ATTACKS[name](model, x, y, eps=eps, tiny_eps=True)
    distances = (adv - x).flatten(1).norm(2 if name == "pgd_l2" else torch.inf, dim=1)
    assert distances.max() <= eps + 1e-6
    assert 0 <= adv.min() <= adv.max() <= 1
