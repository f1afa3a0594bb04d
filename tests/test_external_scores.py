"""An imported or wrapped model gives each file the score that its own pipeline gives it."""

import json
from argparse import Namespace
from collections import defaultdict, deque
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from timm.models._hub import save_for_hf
from torch import nn

from red import models
from red.config import resolve
from red.data.loader import Loader
from red.data.synthetic import write_faces
from red.errors import RedError
from red.evaluation import evaluate
from red.explain import saliency
from red.files import read_csv
from red.models.detector import compute_p_fake
from red.models.weight_import import import_model

X = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SIZES = [(71, 48), (50, 83), (64, 64), (20, 27)]
IMAGES = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)).resize(size, 0)
    for seed, size in enumerate(SIZES)
]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def import_and_load(weights, **arguments):
    import_model(weights, "imported.pt", **arguments)
    return models.load("imported.pt")


def assert_same_scores(model, expected):
    assert expected.std() > 1e-4
    assert torch.allclose(compute_p_fake(model(model.prepare_images(IMAGES))), expected, atol=1e-5)


def score_with_timm(net, **overrides):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net, overrides))
    return net(torch.stack([transform(image) for image in IMAGES])).softmax(1)[:, 1]


class Head(nn.Module):
    """Three logits near `bias`, and then `activation`."""

    def __init__(self, activation, bias=(3.0, 5.0, -1.0)):
        super().__init__()
        self.linear = nn.Linear(3072, 3)
        self.linear.bias.data = torch.tensor(bias)
        self.activation = activation

    def forward(self, x):
        return self.activation(self.linear(x.flatten(1)))


@pytest.mark.parametrize(
    "activation, arguments, get_expected",
    [
        (torch.sigmoid, {"fake": 0}, lambda z: z[:, 0].sigmoid()),
        (torch.sigmoid, {"real": 2}, lambda z: 1 - z[:, 2].sigmoid()),
        (torch.sigmoid, {"fake": [0, 2]}, lambda z: 1 - (-z[:, [0, 2]]).sigmoid().prod(1)),
        (
            lambda z: torch.stack([z[:, 0].sigmoid(), z[:, 1].sigmoid()], 1),
            {"fake": 0},
            lambda z: z[:, 0].sigmoid(),
        ),
        (lambda z: z, {"fake": 0, "multi_label": True}, lambda z: z[:, 0].sigmoid()),
        (lambda z: F.logsigmoid(z[:, 0]), {"fake": 0}, lambda z: z[:, 0].sigmoid()),
        (nn.LogSigmoid(), {"fake": 0}, lambda z: z[:, 0].sigmoid()),
        (lambda z: z[:, :1].sigmoid().log(), {"fake": 0}, lambda z: z[:, 0].sigmoid()),
        (lambda z: -F.softplus(-z[:, :1]), {"real": 0}, lambda z: 1 - z[:, 0].sigmoid()),
        (lambda z: z.log_softmax(1), {"fake": [0, 2]}, lambda z: 1 - z.softmax(1)[:, 1]),
        (lambda z: z.log_softmax(1)[:, 0], {"fake": 0}, lambda z: z.softmax(1)[:, 0]),
        (lambda z: z.softmax(1).log(), {"fake": 0}, lambda z: z.softmax(1)[:, 0]),
        (lambda z: z[:, :1] - 9, {"fake": 0}, lambda z: (z[:, 0] - 9).sigmoid()),
    ],
)
def test_wrap_keeps_own_probability(activation, arguments, get_expected):
    net = Head(activation)
    model = models.wrap(net, 32, 0, 1, **arguments)
    assert torch.allclose(compute_p_fake(model(X)), get_expected(net.linear(X.flatten(1))), atol=1e-5)


@pytest.mark.parametrize("activation", [torch.sigmoid, F.logsigmoid])
def test_saturated_independent_outputs_keep_logits(activation):
    net = Head(lambda z: activation(z[:, :2]), bias=(40.0, -40.0, 0.0))
    model = models.wrap(net, 32, 0, 1, fake=0)
    assert torch.allclose(model(X).diff()[:, 0], net.linear(X.flatten(1))[:, 0])
    assert model.spec["gradients"]


def test_ambiguous_logarithm_requires_scores_argument():
    for net in (torch.jit.trace(Head(F.logsigmoid), X), Head(lambda z: (z.sigmoid() + 1e-4).log())):
        with pytest.raises(RedError, match="log_probabilities"):
            models.wrap(net, 32, 0, 1, fake=2)
        model = models.wrap(net, 32, 0, 1, fake=2, scores="log_probabilities")
        assert torch.allclose(compute_p_fake(model(X)), net(X)[:, 2].exp(), atol=1e-5)


@pytest.mark.parametrize(
    "processor",
    [
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}, resample=3),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
        transformers.BitImageProcessor(size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}),
        transformers.MobileViTImageProcessor(
            size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32}
        ),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_multi_label_transformers_model_matches_its_pipeline(processor):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, initializer_range=0.3, problem_type="multi_label_classification", **sizes
    )
    net = transformers.ViTForImageClassification(config).eval()
    net.save_pretrained("hub")
    processor.save_pretrained("hub")
    expected = net(**processor(IMAGES, return_tensors="pt")).logits.sigmoid()[:, 0]
    assert_same_scores(import_and_load("hub", fake=0), expected)


@pytest.mark.parametrize(
    "name, model_args, data_config",
    [
        ("test_resnet", {"global_pool": "max"}, {"crop_pct": 0.875, "interpolation": "bicubic"}),
        ("test_resnet", {"act_layer": "gelu"}, {"crop_pct": 0.9, "crop_mode": "border"}),
        ("test_vit", {"img_size": 32, "depth": 1, "global_pool": "avg"}, {"crop_mode": "squash"}),
    ],
)
def test_save_for_hf_directory_matches_timm(name, model_args, data_config):
    net = timm.create_model(name, num_classes=2, **model_args).eval()
    save_for_hf(net, "hub", data_config=data_config | {"input_size": (3, 32, 32)}, safe_serialization=True)
    expected = score_with_timm(timm.create_model("local-dir:hub", pretrained=True).eval())
    assert_same_scores(import_and_load("hub", fake=1), expected)
    assert_same_scores(import_and_load("hub/model.safetensors", model=name, fake=1), expected)


def test_model_args_cannot_open_files():
    save_for_hf(timm.create_model("test_resnet", num_classes=2), "hub", safe_serialization=True)
    config = json.loads(Path("hub/config.json").read_text())
    Path("hub/config.json").write_text(json.dumps(config | {"model_args": {"checkpoint_path": "other.pth"}}))
    with pytest.raises(RedError, match="architecture arguments only"):
        import_model("hub", "imported.pt", fake=1)


def test_state_dict_gets_library_transform():
    net = timm.create_model("test_resnet", num_classes=2, global_pool="max").eval()
    torch.save(net.state_dict(), "timm.pth")
    model = import_and_load("timm.pth", model="test_resnet", global_pool="max", fake=1)
    assert_same_scores(model, score_with_timm(net))
    assert import_and_load("timm.pth", model="test_resnet", image_size=32, fake=1).preprocessing.is_default
    torch.save(torchvision.models.shufflenet_v2_x1_5(num_classes=2).state_dict(), "torchvision.pth")
    model = import_and_load("torchvision.pth", model="shufflenet_v2_x1_5", fake=1)
    preset = torchvision.models.get_model_weights("shufflenet_v2_x1_5").DEFAULT.transforms()
    expected = torch.stack([preset(image) for image in IMAGES])
    assert torch.allclose((model.prepare_images(IMAGES) - model.mean) / model.std, expected, atol=1e-5)


@pytest.mark.parametrize("is_zip", [True, False])
def test_training_checkpoint_with_inert_objects_imports(is_zip):
    net = timm.create_model("test_resnet", num_classes=2, global_pool="max").eval()
    arguments = Namespace(gp="max", crop_pct=0.8, interpolation="", img_size=32, output=Path("runs"))
    extras = {
        "best_auc": np.float64(0.9),
        "confusion": np.eye(2),
        "counts": {np.int64(0): 3},
        "history": defaultdict(list, loss=[np.float32(1)]),
        "recent": deque([1, 2], 5),
        "saved_at": datetime(2024, 1, 1),
        "version": torch.__version__,
    }
    content = {"state_dict": net.state_dict(), "args": arguments} | extras
    torch.save(content, "last.pth", _use_new_zipfile_serialization=is_zip)
    expected = score_with_timm(net, crop_pct=0.8, img_size=32)
    assert_same_scores(import_and_load("last.pth", model="test_resnet", fake=1), expected)


def test_import_runs_no_pickled_call():
    class CreatesFile:
        def __reduce__(self):
            return open, ("created", "w")

    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    torch.save({"state_dict": state, "args": Namespace(hook=CreatesFile())}, "last.pth")
    with pytest.raises(RedError, match="open', which RED does not unpickle"):
        import_model("last.pth", "imported.pt", model="test_resnet", fake=1)
    assert not Path("created").exists()


def wrap_cropping_model():
    net = timm.create_model("test_resnet", num_classes=2).eval()
    return models.wrap(net, 32, 0.5, 0.5, fake=1, interpolation="bicubic", crop_pct=0.5)


def test_evaluation_applies_own_preprocessing():
    model = wrap_cropping_model()
    evaluate(model, write_faces(Path("faces"), 3, size=48), "out", attack=False)
    rows = read_csv("out/predictions.csv").query("attack == 'none'")
    expected = compute_p_fake(
        model(model.prepare_images([Image.open(path).convert("RGB") for path in rows.path]))
    )
    assert expected.std() > 1e-4
    assert rows.p_fake.to_numpy() == pytest.approx(expected.detach(), abs=1e-5)


def test_training_loader_crops_image_and_mask_without_cache():
    model = wrap_cropping_model()
    image = IMAGES[0].resize((900, 600))
    mask = Image.new("L", image.size)
    mask.paste(255, (300, 150, 450, 450))  # the left half of the crop
    image.save("image.png")
    mask.save("mask.png")
    row = {"path": "image.png", "crop": "image.png", "mask": "mask.png", "label": 1, "name": "fake"}
    rows = pd.DataFrame([row | {"split": "train", "sha": "0", "width": 900, "height": 600}])
    cfg = resolve(flip=False, degrade=False)
    loader = Loader(rows, model.preprocessing, cfg, torch.device("cpu"), cfg, Path("cache"))
    batch = next(loader.load_batches([[(0, (0,))]]))
    assert batch.x.equal(model.prepare_images([image]))
    assert batch.mask.allclose(model.prepare_masks([mask]))
    assert batch.mask[..., :15].mean() > 0.95
    assert batch.mask[..., 18:].max() < 0.05


def test_ensemble_members_keep_their_crops():
    cropping_model = wrap_cropping_model()
    uncropped_model = models.build("spectral", image_size=64)
    assert models.load(cropping_model, cropping_model).preprocessing == cropping_model.preprocessing
    ensemble = models.load(cropping_model, uncropped_model)
    x = ensemble.prepare_images(IMAGES[2:3])
    expected = (compute_p_fake(cropping_model(x[..., 16:48, 16:48])) + compute_p_fake(uncropped_model(x))) / 2
    assert torch.allclose(compute_p_fake(ensemble(x)), expected, atol=1e-6)


class TwoBranches(nn.Module):
    """A branch on the image, and a later one on `transform` of it, whose features count `weight` times."""

    def __init__(self, transform, weight=1.0):
        super().__init__()
        self.transform = transform
        self.weight = weight
        self.image_branch = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU())
        self.second_branch = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU())
        self.head = nn.Linear(16, 2)
        self.head.weight.data = torch.tensor([[-1.0], [1.0]]).repeat(1, 16)

    def forward(self, x):
        maps = [self.image_branch(x), self.weight * self.second_branch(self.transform(x))]
        return self.head(torch.cat([feature_map.mean((2, 3)) for feature_map in maps], 1))


DCT = torch.cos(torch.pi / 32 * torch.arange(32)[:, None] * (torch.arange(32) + 0.5)) / 4


@pytest.mark.parametrize(
    "transform, weight, expected",
    [
        (lambda x: torch.fft.fftshift(torch.fft.fft2(x)).abs().log1p(), 1, "image_branch"),
        (lambda x: torch.fft.rfft2(x.detach()).abs(), 1, "image_branch"),
        (lambda x: DCT @ x @ DCT.T, 1, "image_branch"),
        (lambda x: x, 0, "image_branch"),
        (lambda x: torch.fft.ifft2(torch.fft.fft2(x)).real, 1, "second_branch"),
        (lambda x: DCT.T @ (DCT @ x @ DCT.T) @ DCT, 1, "second_branch"),
    ],
)
def test_gradcam_layer_is_spatial_and_reached(transform, weight, expected):
    model = models.wrap(TwoBranches(transform, weight), 32, 0, 1, fake=1)
    assert model.spec["layer"] == expected
    assert saliency(model, X, "gradcam").flatten(1).any(1).all()
