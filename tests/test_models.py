"""Building models: pretrained weights, model settings and checkpoints."""

import copy
import shutil
from pathlib import Path

import pytest
import timm
import torch
from conftest import run_cli_expecting_error
from timm.layers import DropPath

from red import models
from red.config import resolve
from red.config.experiments import expand_runs
from red.config.naming import get_resource_path
from red.errors import RedError
from red.explain import saliency
from red.explain.inspection import list_methods
from red.models import checkpoints, factory, pretrained
from red.models.backbones import Stream
from red.training import train, train_all


@pytest.fixture(scope="module")
def weights_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("weights") / "mine.pth"
    torch.save(timm.create_model("resnet10t", num_classes=2).state_dict(), file)
    return file


@pytest.mark.parametrize("name", ["test_vit", "resnet14t", "test_efficientnet"])
def test_weights_of_another_architecture_raise(name, weights_file):
    with pytest.raises(RedError, match="mine.pth"):
        models.build(name, weights=weights_file, image_size=32)


def test_dropped_head_is_logged_and_random_head_is_not_scored(weights_file, faces, capfd):
    models.build("resnet10t", weights=weights_file, image_size=32)
    assert "of 2 outputs, is dropped" in capfd.readouterr().err
    assert "random head" in run_cli_expecting_error(
        "train", "--data", faces, "--model", "resnet10t", "--weights", weights_file, "--epochs", 0
    )


def test_a_weights_directory_must_initialise_a_run_of_the_experiment(checkpoint, tiny, weights_file):
    shutil.copy(weights_file, "resnet10t.pth")
    settings = {"small": False, "pretrained": True, "weights": ".", "epochs": 1, "max_samples": 8}
    with pytest.raises(RedError, match="initialises none of"):
        train(tiny(model=f"{checkpoint}+{checkpoint}", **settings))
    assert len(train_all(tiny(model=["resnet10t", str(checkpoint)], **settings))) == 2


def test_backbone_uses_own_normalisation_except_in_paper_profile():
    default_model = models.build("vit_b16", small=True, pretrained=False)
    paper_model = models.build("vit_b16", small=True, pretrained=False, profile="paper")
    assert default_model.mean.flatten().tolist() == [0.5] * 3
    assert paper_model.mean[0, 0].item() == pytest.approx(0.485)


def test_partial_patches_raise_when_building_and_are_blank_in_saliency():
    with pytest.raises(RedError, match="Use --image-size 32"):
        models.build("vit_b16", small=True, pretrained=False, image_size=40)
    torch.manual_seed(0)
    spec = {"name": "vit_b16", "image_size": 40, "classes": ["real", "fake"], "small": True, "drop_path": 0}
    maps = saliency(Stream(spec), torch.rand(2, 3, 40, 40))
    assert maps.max() == 1
    assert not maps[:, 32:].any()
    assert not maps[:, :, 32:].any()


@pytest.mark.parametrize(
    "name, settings, cause",
    [
        ("vgg11", {"image_size": 16}, "cannot take --image-size 16"),
        ("densenet121", {"drop_path": 0.1}, "cannot take --drop-path"),
        ("resnet18.a9_in1k", {}, "did you mean 'resnet18.a"),
    ],
)
def test_unsupported_backbone_setting_raises(name, settings, cause):
    with pytest.raises(RedError, match=cause):
        models.build(name, **settings)


@pytest.mark.parametrize(
    "name",
    [
        "xcit_nano_12_p16_224",
        "cait_xxs24_224",
        "pit_ti_224",
        "coat_lite_tiny",
        "volo_d1_224",
        "crossvit_tiny_240",
    ],
)
def test_transformer_without_token_grid_rejects_gradcam_and_rollout(name):
    model = models.build(name, pretrained=False)
    assert list_methods(model) == ["occlusion", "ig", "lime", "shap", "rise", "lrp"]
    for method in ("gradcam", "rollout"):
        with pytest.raises(RedError, match=f"cannot explain {name}. Use --method occlusion"):
            saliency(model, torch.rand(1, 3, 224, 224), method)


def test_invalid_checkpoint_gives_one_line_error(checkpoint, tmp_path):
    content = torch.load(checkpoint)
    torch.save(content | {"spec": {}}, tmp_path / "empty.pt")
    content["model_state_dict"]["head.weight"][0, 0] = torch.nan
    torch.save(content, tmp_path / "nan.pt")
    for name, cause in {"empty.pt": "does not describe a model", "nan.pt": "NaN or infinity"}.items():
        assert cause in run_cli_expecting_error("predict", checkpoint, "--checkpoint", tmp_path / name)


def test_save_checkpoint_moves_tensors_to_cpu(checkpoint, tmp_path):
    class MockDeviceTensor(torch.Tensor):
        def cpu(self):
            return torch.ones(1)

    optimizer_state = {"state": {0: torch.zeros(1).as_subclass(MockDeviceTensor)}}
    checkpoints.save_checkpoint(tmp_path / "a.pt", models.load(checkpoint), optimizer=optimizer_state)
    assert torch.load(tmp_path / "a.pt")["optimizer"]["state"][0].item() == 1


@pytest.mark.parametrize(
    "name, settings, cause",
    [
        ("xception", {"drop_path": 0.1, "small": True}, "cannot take --drop-path 0.1"),
        ("spectral", {"drop_path": 0.1}, "cannot take --drop-path 0.1"),
        ("spectral", {"small": True}, "--small"),
        ("test_resnet", {"small": True}, "--small"),
        ("spectral", {"fusion": "concat"}, "--fusion concat"),
        ("spectral", {"weights": "mine.pth", "pretrained": True}, "--weights"),
        ("vit.pt", {"weights": "mine.pth", "pretrained": True}, "--weights"),
        ("vit.pt", {"pretrained": True}, "--pretrained is unused"),
        ("spectral", {"pretrained": True}, "--pretrained is unused"),
        ("vit.pt", {"weights": ".", "pretrained": True}, "initialises none of vit.pt"),
        ("resnet10t", {"weights": ".", "pretrained": True}, "expected NAME.safetensors"),
        ("vit.pt", {"image_size": 64}, "input of 32 pixels"),
        ("vit.pt", {"normalisation": "imagenet"}, "--normalisation imagenet"),
        ("vit.pt", {"fusion": "attention"}, "--fusion attention"),
    ],
)
def test_setting_without_effect_raises(name, settings, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints.save_checkpoint(
        "vit.pt", models.build("vit_b16", small=True, pretrained=False, image_size=32)
    )
    with pytest.raises(RedError, match=cause):
        models.build(name, **{"pretrained": False, "image_size": 32} | settings)


def test_drop_path_applies_to_checkpoint(tmp_path):
    path = tmp_path / "fused.pt"
    original = models.build("vit_b16+spectral", small=True, pretrained=False, image_size=32)
    checkpoints.save_checkpoint(path, original, epoch=3)
    model = models.build(str(path), drop_path=0.3)
    checkpoints.save_checkpoint(path, model)
    rates = [layer.drop_prob for layer in models.load(path).modules() if isinstance(layer, DropPath)]
    x = torch.rand(2, 3, 32, 32)
    assert max(rates) == pytest.approx(0.3)
    assert model(x).equal(original(x))
    assert model.metadata["epoch"] == 3
    assert models.build(str(path), profile="paper").image_size == 32


@pytest.mark.parametrize("name", ["xception", "spectral"])
def test_format_2_spec_with_unused_settings_loads(name, tmp_path):
    spec = {"name": name, "image_size": 32, "classes": ["real", "fake"], "small": True, "drop_path": 0.2}
    original = Stream(spec).eval()
    torch.save({"format": 2, "spec": spec, "model_state_dict": original.state_dict()}, tmp_path / "old.pt")
    x = torch.rand(2, 3, 32, 32)
    for model in (models.load(tmp_path / "old.pt"), models.build(str(tmp_path / "old.pt"))):
        assert model(x).equal(original(x))
        assert model.preprocessing.is_default


@pytest.mark.parametrize(
    "profile", sorted(path.stem for path in get_resource_path("profiles").glob("*.yaml"))
)
def test_profile_states_only_effective_model_settings(profile, monkeypatch):
    """Builds every run on a tiny backbone; a run's checkpoint is the model that the earlier run built."""
    models_by_directory = {}

    def load_built_model(path):
        directory = Path(path).parent
        if directory in models_by_directory:
            return copy.deepcopy(models_by_directory[directory])
        return checkpoints.load_checkpoint(checkpoints.BUNDLED_DETECTOR)

    def create_tiny_stream(spec):
        has_drop_path = spec["drop_path"] and spec["name"].startswith(("efficientnet", "convnext"))
        if spec["small"]:
            return Stream(spec)
        return Stream(spec | {"name": "test_efficientnet" if has_drop_path else "spectral"})

    monkeypatch.setattr(factory, "load_checkpoint", load_built_model)
    monkeypatch.setattr(pretrained, "_create_random_stream", create_tiny_stream)
    cfg = resolve(profile=profile, outdir="runs")
    for name, run in expand_runs(cfg).items():
        model = models.create_model(run.model_copy(update={"pretrained": False}))
        models_by_directory[Path("runs", name)] = model
        assert model.image_size == run.image_size or "image_size" not in run.model_fields_set
