"""External models, wrapped in Python or imported from their weights."""

import json
import re
from types import SimpleNamespace

import pandas as pd
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import PORTRAIT, ROOT, format_flags, run_cli, run_cli_expecting_error
from pypdf import PdfReader
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from safetensors.torch import save_file
from torch import nn

from red import attacks, models
from red.bench.baselines import build_baseline_model
from red.data.images import open_image
from red.data.synthetic import write_faces
from red.errors import RedError
from red.evaluation import adversarial, evaluate
from red.evaluation.comparison import compare
from red.explain import explain, saliency
from red.explain.fidelity import compute_correlation
from red.files import read_csv
from red.models.detector import compute_p_fake
from red.predict import predict
from red.predict.calibration import calibrate

X = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CHEAP_ATTACKS = {"sweep": 8, "eval_pgd_steps": 2, "attack_samples": 4}


class TransformedNet(nn.Module):
    """`net`, with `preprocess` applied to its input and `postprocess` to its output."""

    def __init__(self, net, postprocess=lambda z: z, preprocess=lambda x: x):
        super().__init__()
        self.net = net
        self.postprocess = postprocess
        self.preprocess = preprocess

    def forward(self, x):
        return self.postprocess(self.net(self.preprocess(x)))


@pytest.fixture(scope="module")
def reference_net(checkpoint):
    """The trained `checkpoint` as a plain nn.Sequential."""
    return build_baseline_model(models.load(checkpoint))


@pytest.fixture(scope="module")
def unseen_faces(tmp_path_factory):
    return write_faces(tmp_path_factory.mktemp("others"), 20, size=32, seed=5)


@pytest.mark.parametrize(
    "postprocess, arguments",
    [
        (lambda z: z.flip(1), {"fake": 0}),
        (lambda z: z.diff(), {"fake": 0}),
        (lambda z: -z.diff()[:, 0], {"real": 0}),
        (lambda z: z.diff().sigmoid(), {"fake": 0}),
        (lambda z: z.softmax(1), {"fake": 1}),
        (lambda z: z.softmax(1)[:, 1], {"fake": 0}),
        (lambda z: z.log_softmax(1), {"fake": 1}),
        (lambda z: z[:, [1, 0, 1]] - torch.tensor([2.0, 1, 2]).log(), {"fake": [0, 2]}),
        (lambda z: SimpleNamespace(logits=z, loss=None), {"fake": 1}),
        (lambda z: {"cls": z, "prob": z.softmax(1)}, {"fake": 1, "output": "cls"}),
        (lambda z: (z.repeat(1, 64), z), {"fake": 1}),
    ],
)
def test_every_output_format_gives_same_probability(reference_net, postprocess, arguments):
    net = TransformedNet(reference_net, postprocess, lambda x: x / 2 + 0.5)
    model = models.wrap(net, 32, 0.5, 0.5, **arguments)
    assert torch.allclose(compute_p_fake(model(X)), compute_p_fake(reference_net(X)), atol=1e-5)
    assert model.spec["gradients"]


def test_logit_in_unit_interval_is_not_read_as_probability():
    net = nn.Sequential(nn.Flatten(), nn.Linear(3072, 1))
    net[1].weight.data *= 0.01
    net[1].bias.data.fill_(0.5)
    assert torch.allclose(compute_p_fake(models.wrap(net, 32, 0, 1, 0)(X)), net(X).sigmoid()[:, 0])
    with pytest.raises(RedError, match="unknown kind"):
        models.wrap(torch.jit.trace(net, X), 32, 0, 1, 0)


def test_wrap_validates_arguments_and_leaves_module_unchanged(reference_net):
    net = TransformedNet(reference_net, preprocess=lambda x: x.view(len(x), -1).view_as(x)).train()
    assert models.wrap(net, 32, 0, 1, 1)(X).shape == (4, 2)
    assert net.training
    net.eval()
    for arguments, cause in [
        ((net, 32, 0, 1), "expected exactly one"),
        ((net, 32, 0, 1, 2), "out of range for a model with 2 outputs"),
        ((TransformedNet(reference_net, torch.diff), 32, 0, 1, 1), "expected fake=0"),
        ((net, 32, (124, 116, 104), 58, 1), "0-255 scale"),
        ((nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), 32, 0, 1, 1), "fails on images of 32 pixels"),
        ((net.state_dict(), 32, 0, 1, 1), "red import"),
    ]:
        with pytest.raises(RedError, match=cause):
            models.wrap(*arguments)
    with pytest.raises(RedError, match="wrap"):
        evaluate(net, "demo")


def test_wrapped_copy_gives_same_metrics_as_checkpoint(checkpoint, reference_net, unseen_faces, capfd):
    settings = {"sweep": [1, 8], "eval_pgd_steps": 2, "attack_samples": 8}
    expected = evaluate(checkpoint, unseen_faces, **settings)
    model = models.wrap(reference_net, 32, 0, 1, fake=1, name=expected.model[0])
    pd.testing.assert_frame_equal(evaluate(model, unseen_faces, **settings), expected)
    assert capfd.readouterr().err.count("cannot know what") == 1
    assert expected.accuracy[0] > 0.7


def test_changed_module_code_is_evaluated_again(reference_net, unseen_faces):
    original = models.wrap(TransformedNet(reference_net), 32, 0, 1, fake=1)
    negated = models.wrap(TransformedNet(reference_net, torch.neg), 32, 0, 1, fake=1)
    original_metrics = evaluate(original, unseen_faces, "out", attack=False)
    negated_metrics = evaluate(negated, unseen_faces, "out", attack=False)
    assert original_metrics.auc[0] > 0.7
    assert negated_metrics.auc[0] == pytest.approx(1 - original_metrics.auc[0])
    assert "may be reversed" in negated_metrics.note[0]


def test_every_stage_accepts_wrapped_model(checkpoint, reference_net, unseen_faces):
    model = models.wrap(reference_net, 32, 0, 1, fake=1)
    assert explain(model, unseen_faces, explain_samples=2)["map"][0] == "gradcam"
    directory = compare(
        {"wrapped": model, "native": checkpoint}, unseen_faces, eval_pgd_steps=2, attack_samples=4
    )
    assert read_csv(directory / "mcnemar.csv").p[0] == 1
    uncalibrated = predict(PORTRAIT, checkpoint=model).iloc[0]
    assert len(calibrate(model, unseen_faces)) > 5
    calibrated = predict(PORTRAIT, checkpoint=model).iloc[0]
    assert calibrated.p_fake != uncalibrated.p_fake
    assert "cannot know" in calibrated.caveat


@pytest.mark.parametrize(
    "transforms",
    [
        {"preprocess": lambda x: (255 * x).round() / 255},
        {"preprocess": lambda x: torch.from_numpy(x.numpy())},
        {"postprocess": torch.Tensor.detach},
    ],
)
def test_model_without_gradients_gets_black_box_methods(reference_net, unseen_faces, transforms, monkeypatch):
    monkeypatch.setattr(adversarial, "SQUARE_QUERIES", 150)
    model = models.wrap(TransformedNet(reference_net, **transforms), 32, 0, 1, fake=1)
    metrics = evaluate(model, unseen_faces, sweep=48, eps=48, attack_samples=8)
    worst = metrics.query("attack == 'worst'").iloc[0]
    assert worst.attacks == "square150"
    assert "black-box" in worst.note
    assert worst.ari < 0.7
    assert saliency(model, X).equal(saliency(model, X, "occlusion"))
    with pytest.raises(RedError, match="needs gradients"):
        attacks.fgsm(model, X, torch.zeros(4))


def initialize_batch_norms(net, x):
    """Return `net` in eval mode with the statistics of the batch `x`, so that activations do not vanish."""
    torch.optim.swa_utils.update_bn([x], net)
    return net.eval()


@pytest.mark.parametrize(
    "name, expected_layer, requested_layer",
    [
        ("resnet18", "layer4", None),
        ("resnet18", "layer2", "layer2"),
        ("shufflenet_v2_x0_5", "conv5", None),
    ],
)
def test_gradcam_on_plain_module_matches_reference(name, expected_layer, requested_layer):
    torch.manual_seed(0)
    net = torchvision.models.get_model(name, num_classes=2)
    x = torch.rand(4, 3, 96, 96)
    maps = saliency(initialize_batch_norms(net, x), x, "gradcam", requested_layer)
    reference = GradCAM(net, [net.get_submodule(expected_layer)])
    expected = torch.from_numpy(reference(x, [ClassifierOutputTarget(1)] * 4))
    assert maps.any()
    assert (compute_correlation(maps, expected)[expected.flatten(1).any(1)] > 0.99).all()


def test_custom_attack_counts_towards_worst_case(checkpoint, unseen_faces):
    def run_strong_attack(model, x, y, eps):
        return attacks.apgd(model, x, y, eps, 20)

    def make_grey_images(model, x, y, eps):
        return torch.full_like(x, 0.5)

    settings = {"sweep": 4, "eps": 4, "alpha": 0.1, "eval_pgd_steps": 1, "attack_samples": 16}
    metrics = evaluate(checkpoint, unseen_faces, attacks={"mine": run_strong_attack}, **settings)
    metrics = metrics.set_index("attack")
    assert metrics.accuracy["worst"] <= metrics.accuracy["mine"] < metrics.accuracy["none"]
    assert metrics.attacks["worst"] == "fgsm+pgd1+mine"
    with pytest.raises(RedError, match="leaves its budget"):
        evaluate(checkpoint, unseen_faces, attacks={"grey": make_grey_images}, **settings)


def import_and_load(*arguments):
    run_cli("import", *arguments, "--out", "mine.pt")
    return models.load("mine.pt")


def save_training_checkpoint(net, file):
    state = {f"module.{key}": value for key, value in net.state_dict().items()}
    optimizer_state = torch.optim.Adam(net.parameters()).state_dict()
    torch.save({"epoch": 1, "state_dict": state, "optimizer": optimizer_state}, file)


@pytest.mark.parametrize(
    "output_count, fake, file", [(1, 0, "w.pth"), (2, 0, "w.pth"), (2, 1, "w.safetensors")]
)
@pytest.mark.parametrize("name, options", [("test_resnet", {}), ("test_vit", {"img_size": 32})])
def test_imported_timm_model_keeps_probabilities(name, options, output_count, fake, file):
    net = timm.create_model(name, num_classes=output_count, **options).eval()
    if file.endswith(".safetensors"):
        save_file(net.state_dict(), file)
    else:
        save_training_checkpoint(net, file)
    flags = format_flags(model=name, image_size=32, mean="0.5,0.4,0.3", std=0.25, fake=fake)
    model = import_and_load(file, *flags)
    logits = net((X - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.25)
    probabilities = logits.sigmoid() if output_count == 1 else logits.softmax(1)
    assert torch.allclose(compute_p_fake(model(X)), probabilities[:, fake], atol=1e-4)


def test_imported_torchvision_model_keeps_probabilities():
    torch.manual_seed(0)
    net = torchvision.models.efficientnet_b0(num_classes=2)
    for _ in range(10):  # updates the batch norm statistics
        net(X)
    torch.save(net.state_dict(), "w.pth")
    model = import_and_load("w.pth", "--model", "efficientnet_b0", "--image-size", 32, "--fake", 1)
    x = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(X)
    assert torch.allclose(compute_p_fake(model(X)), net.eval()(x).softmax(1)[:, 1], atol=1e-4)
    assert model.spec["origin"]["library"] == "torchvision"


def save_tiny_vit(directory):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, id2label={0: "Fake", 1: "Real"}, initializer_range=0.3, **sizes
    )
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_std=[0.2, 0.3, 0.4])
    net = transformers.ViTForImageClassification(config).eval()
    net.save_pretrained(directory)
    processor.save_pretrained(directory)
    return net, processor


def test_imported_transformers_model_keeps_probabilities(unseen_faces, tmp_path):
    net, processor = save_tiny_vit(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "remote.py").write_text("raise SystemExit('remote code ran')")
    config["auto_map"] = {"AutoModelForImageClassification": "remote.Net", "AutoConfig": "remote.Config"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "0 'Fake', 1 'Real'" in run_cli_expecting_error("import", tmp_path, "--out", "mine.pt")
    model = import_and_load(tmp_path, "--fake", 0)
    run_cli("eval", "mine.pt", "--data", unseen_faces, *format_flags(**CHEAP_ATTACKS), "--outdir", "out")
    rows = read_csv("out/predictions.csv").query("attack == 'none'")
    inputs = processor([open_image(path) for path in rows.path], return_tensors="pt")
    expected = net(**inputs).logits.softmax(1)[:, 0].detach()
    assert len(rows) == 40
    assert expected.std() > 0.001
    assert rows.p_fake.to_numpy() == pytest.approx(expected, abs=1e-4)
    assert saliency(model, X, "lrp").any()
    net.vit.save_pretrained(tmp_path)
    assert "do not fit" in run_cli_expecting_error("import", tmp_path, "--fake", 0, "--out", "headless.pt")


def test_import_rejects_mismatched_or_ambiguous_input(checkpoint):
    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    contents_by_error = {
        "do not fit": {key: value for key, value in state.items() if key != "fc.bias"},
        "1 tensors do not fit": state | {"extra.weight": torch.ones(1)},
        "'model' and 'ema'": {"model": state, "ema": state},
        "does not unpickle": {"model": state, "net": nn.Linear(1, 1)},
        "no state dict": [1, 2],
    }
    command = ["import", "w.pt", "--model", "test_resnet"]
    for cause, content in contents_by_error.items():
        torch.save(content, "w.pt")
        assert cause in run_cli_expecting_error(*command, "--fake", 1, "--out", "m.pt")
    torch.save(state, "w.pt")
    assert "which output means fake" in run_cli_expecting_error(*command, "--out", "m.pt")
    assert "Pass --model" in run_cli_expecting_error("import", "w.pt", "--fake", 1, "--out", "m.pt")
    for existing_file in ("w.pt", checkpoint):
        assert "exists" in run_cli_expecting_error(*command, "--fake", 1, "--out", existing_file)
    assert "red import" in run_cli_expecting_error("eval", "w.pt", "--data", "demo")


def test_every_command_accepts_imported_checkpoint(checkpoint, unseen_faces, capsys):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=1).state_dict(), "w.pth")
    for _ in range(2):  # the second import replaces the first one's output
        import_and_load("w.pth", "--model", "test_resnet", "--image-size", 64, "--fake", 0)
    run_cli("explain", "mine.pt", "--data", unseen_faces, "--explain-samples", 2, "--layer", "layer2")
    run_cli("predict", PORTRAIT, "--checkpoint", "mine.pt", "--report", "evidence.html")
    assert "cannot know" in capsys.readouterr().out
    run_cli("train", "--model", "mine.pt", "--data", unseen_faces, "--epochs", 1, "--outdir", "tuned")
    assert evaluate("tuned/best.pt", unseen_faces, attack=False).n[0] == 6
    flags = format_flags(
        data=unseen_faces, explain_samples=2, corruption_samples=0, outdir="card", **CHEAP_ATTACKS
    )
    run_cli("scorecard", "mine.pt", checkpoint, *flags)
    (page,) = PdfReader("card/scorecard.pdf").pages
    assert "mine: RED cannot know" in page.extract_text()
    assert "8/255" in capsys.readouterr().out
    lines = read_csv("card/scorecard.csv").query("section == 'Clean' and measure == 'AUC'")
    assert lines.value.iloc[1] == pytest.approx(evaluate(checkpoint, unseen_faces, attack=False).auc[0])


def test_your_detector_page_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    (tmp_path / "faces").symlink_to(write_faces(tmp_path / "drawn", 4, size=32))
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "mine.pth")
    page = (ROOT / "docs/your-detector.md").read_text("utf-8")
    page = page.replace("224", "32").replace("resnet18", "test_resnet")
    for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines():
        run_cli(*line.partition("#")[0].split()[1:])
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert len(list(tmp_path.rglob("scorecard.pdf"))) == 2
