"""Passes without gradients in ONNX Runtime, their cache, and the face detector's own cascade."""

import copy
import os
import signal
import stat
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import cbook
from PIL import Image
from torch import nn

from red import models
from red.attacks.checks import stabilize_model
from red.attacks.search import evaluating
from red.bench.baselines import build_baseline_model
from red.config.settings import Config
from red.data import load
from red.data.examples import load_example_faces
from red.data.images import open_image
from red.data.loader import Loader
from red.data.mtcnn import run_mtcnn
from red.device.onnx_sessions import create_session
from red.evaluation.inference import Scorer, score_corruptions
from red.explain.fidelity_evaluation import measure_maps
from red.explain.methods import saliency
from red.files.cache import clear_cache
from red.models import acceleration, tracing
from red.models.acceleration import AcceleratedModel, AcceleratedStream, accelerate_model
from red.models.backbones import Stream
from red.models.checkpoints import save_checkpoint
from red.models.detector import list_streams
from red.predict import Judge
from red.predict.inference import DetectorRunner
from red.training import losses
from red.training.trainer import Trainer
from red.training.validation import validate_model

PORTRAIT = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
IMAGES = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def export_cache(monkeypatch, tmp_path):
    """An empty cache, with thresholds under which every job on a small CNN is exported."""
    monkeypatch.setenv("RED_CACHE", str(tmp_path))
    monkeypatch.setattr(acceleration, "MIN_CONV_WEIGHT_COUNT", 1)
    monkeypatch.setattr(acceleration, "MIN_JOB_PIXEL_COUNT", 1)
    return tmp_path / "onnx"


@pytest.fixture
def model():
    torch.manual_seed(0)
    return models.build("resnet50", small=True, pretrained=False, image_size=32).eval()


def assert_same_probabilities(accelerated, model, x=IMAGES):
    torch.testing.assert_close(accelerated(x).softmax(1), model(x).softmax(1), rtol=0, atol=1e-4)


def test_small_model_is_not_exported(model):
    assert accelerate_model(model, 10**6) is model


def test_export_is_private_reused_and_cleared(export_cache, model, monkeypatch):
    assert_same_probabilities(accelerate_model(model, 1), model)
    (path,) = export_cache.glob("*.zip")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    monkeypatch.setattr(acceleration, "convert_to_onnx", pytest.fail)
    assert isinstance(accelerate_model(model, 1), AcceleratedStream)
    monkeypatch.setattr("red.files.cache.get_cache_roots", lambda: (export_cache.parent,) * 2)
    clear_cache()
    assert not path.exists()


def test_new_weights_get_a_new_export_and_evict_the_oldest(export_cache, model, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_CACHED_EXPORTS", 1)
    accelerate_model(model, 1)
    model.head.bias.data[0] += 1
    assert_same_probabilities(accelerate_model(model, 1), model)
    assert len(list(export_cache.glob("*.zip"))) == 1


def test_damaged_export_is_rebuilt(export_cache, model):
    accelerate_model(model, 1)
    (path,) = export_cache.glob("*.zip")
    flipped = bytearray(path.read_bytes())
    flipped[len(flipped) // 2] ^= 0x40
    for content in (flipped, flipped[:100]):
        path.write_bytes(content)
        assert_same_probabilities(accelerate_model(model, 1), model)
        assert path.read_bytes() != content


def test_unexportable_model_runs_in_torch_silently(export_cache, capfd):
    spectral = models.build("spectral", image_size=32).eval()
    assert type(accelerate_model(spectral, 1)) is Stream
    assert capfd.readouterr() == ("", "")


class BrightnessBranch(nn.Module):
    def forward(self, x):
        return -x if x.mean() > 0.9 else x


@pytest.mark.parametrize(("first_layer", "is_exported"), [(nn.Identity(), True), (BrightnessBranch(), False)])
def test_wrapped_module_is_never_cached_nor_traced_along_one_branch(export_cache, first_layer, is_exported):
    net = nn.Sequential(first_layer, nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    wrapped = models.wrap(net, 32, mean=0, std=1, fake=1)
    accelerated = accelerate_model(wrapped, 1)
    assert isinstance(accelerated, AcceleratedModel) == is_exported
    assert_same_probabilities(accelerated, wrapped, torch.ones_like(IMAGES))
    assert not list(export_cache.glob("*.zip"))


def test_accelerated_model_has_gradients_and_survives_copy_and_fork(export_cache, model):
    accelerated = accelerate_model(model, 1)
    x = IMAGES.clone().requires_grad_()
    assert torch.autograd.grad(accelerated(x).diff().sum(), x)[0].any()
    expected = accelerated(IMAGES)
    assert torch.equal(copy.deepcopy(accelerated)(IMAGES), expected)
    child_pid = os.fork()
    if not child_pid:
        try:
            signal.alarm(60)
            torch.set_num_threads(1)
            os._exit(int(not torch.allclose(accelerated(IMAGES), expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child_pid, 0)[1] == 0


def test_session_has_the_thread_count_of_torch(export_cache, model, monkeypatch):
    content = accelerate_model(model, 1).network.content
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert create_session(content).get_session_options().intra_op_num_threads == 3


@pytest.fixture(scope="module")
def manifest():
    return load(Config(data="demo")).groupby(["split", "label"]).head(3).reset_index(drop=True)


def test_scoring_and_validation_agree_with_torch(manifest, export_cache, model, monkeypatch):
    cfg = Config(data="demo", device="cpu")

    def compute_results():
        scorer = Scorer(model, manifest, cfg)
        p_fake = scorer.collect(score_corruptions(scorer, ["none", "jpeg75"])).p_fake
        loader = Loader(manifest, 32, cfg, torch.device("cpu"))
        return [*p_fake, validate_model(model, loader, manifest, cfg)["loss"]]

    exported_results = compute_results()
    assert len(list(export_cache.glob("*.zip"))) == 1  # validation's export is not cached
    monkeypatch.setattr(acceleration, "MIN_JOB_PIXEL_COUNT", 10**12)
    assert exported_results == pytest.approx(compute_results(), abs=1e-4)


def test_adversarial_training_attacks_the_current_weights(manifest, model, monkeypatch):
    cfg = Config(data="demo", device="cpu", amp=False, adv_train="pgd", pgd_steps=2, batch_size=6, lr=0.01)
    errors = []
    run_training_attack = losses.run_training_attack

    def check_attacked_model(attacked_model, x, *arguments):
        assert attacked_model is not model
        with evaluating(model, x.device):
            errors.append((attacked_model(x) - model(x)).abs().max().item())
        return run_training_attack(attacked_model, x, *arguments)

    monkeypatch.setattr(losses, "run_training_attack", check_attacked_model)
    trainer = Trainer(model, manifest, cfg)
    for epoch in (1, 2, 3):
        trainer.run_epoch(epoch)
    assert len(errors) >= 3
    assert max(errors) < 1e-4


def test_model_checks_are_skipped_only_for_unmodified_or_frozen_models(model, monkeypatch):
    frozen = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2))
    stabilize_model(frozen, IMAGES, is_frozen=True)
    with model.head.register_forward_hook(lambda _, __, logits: logits + torch.randn_like(logits)):
        assert stabilize_model(model, IMAGES).is_random
    monkeypatch.setattr("red.attacks.checks.diagnose_model", pytest.fail)
    assert stabilize_model(model, IMAGES) is model
    assert stabilize_model(frozen, IMAGES) is frozen


@pytest.mark.parametrize(
    ("method", "layer", "uses_export"),
    [("gradcam", None, True), ("gradcam++", None, True), ("gradcam", "layer2", False), ("lrp", None, False)],
)
def test_heatmaps_from_an_export_agree_with_torch(model, method, layer, uses_export, request):
    expected = saliency(model, IMAGES, method, layer)
    export_cache = request.getfixturevalue("export_cache")
    torch.testing.assert_close(saliency(model, IMAGES, method, layer), expected, rtol=0, atol=1e-3)
    assert bool(list(export_cache.glob("*.zip"))) == uses_export
    accelerated_maps = saliency(accelerate_model(model, 1), IMAGES, method, layer)
    torch.testing.assert_close(accelerated_maps, expected, rtol=0, atol=1e-3)
    assert expected.any()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_map_scores_agree_with_torch(manifest, model, is_wrapped, request):
    if is_wrapped:
        model = models.wrap(build_baseline_model(model), 32, mean=0, std=1, fake=1)
    rows = manifest[manifest.split == "test"].reset_index(drop=True)
    cfg = Config(data="demo", device="cpu", explain_samples=2)
    expected = measure_maps(Scorer(model, rows, cfg))["fidelity"]
    request.getfixturevalue("export_cache")
    scorer = Scorer(model, rows, cfg)
    pd.testing.assert_frame_equal(measure_maps(scorer)["fidelity"], expected, atol=0.02)
    assert isinstance(scorer.select_model(0), AcceleratedModel if is_wrapped else AcceleratedStream)


def test_fusion_exports_its_cnn_and_keeps_its_spectral_stream(export_cache):
    fusion = models.build("resnet50+spectral", small=True, pretrained=False, image_size=32).eval()
    accelerated = accelerate_model(fusion, 1)
    assert [type(stream) for stream in list_streams(accelerated)] == [AcceleratedStream, Stream]
    assert [type(stream) for stream in list_streams(fusion)] == [Stream, Stream]
    assert_same_probabilities(accelerated, fusion)


@pytest.mark.parametrize("checkpoint", ["bundled:detector", "bundled:robust"])
def test_bundled_graph_agrees_with_torch_and_needs_no_cache(checkpoint, export_cache, monkeypatch):
    """After a change to the bundled weights or to the runner's outputs, `make graphs` repairs this."""
    monkeypatch.setattr("red.predict.inference.load_checkpoint", pytest.fail)
    runner = DetectorRunner(checkpoint, torch.device("cpu"))
    x = runner.description.prepare_images(load_example_faces())
    outputs = runner.compute_outputs(x)
    torch.testing.assert_close(outputs, runner.compute_outputs(x.requires_grad_()), rtol=0, atol=2e-4)
    assert not list(export_cache.glob("*.zip"))


def test_detector_in_memory_is_exported_for_a_large_batch(model, request, monkeypatch):
    judge = Judge(model, "cpu")
    expected = judge.predict(PORTRAIT).p_fake[0]
    export_cache = request.getfixturevalue("export_cache")
    judge.accelerate(1)
    monkeypatch.setattr(Stream, "embed", pytest.fail)
    assert judge.predict(PORTRAIT).p_fake[0] == pytest.approx(expected, abs=1e-4)
    assert not list(export_cache.glob("*.zip"))


def test_failed_export_of_a_judge_is_not_repeated(model, export_cache, monkeypatch):
    convert = Mock(side_effect=tracing.ExportError("unsupported operator"))
    monkeypatch.setattr("red.models.acceleration.convert_to_onnx", convert)
    judge = Judge(model, "cpu")
    p_fake = [judge.predict(PORTRAIT).p_fake[0] for _ in range(2)]
    assert convert.call_count == 1
    assert p_fake[0] == p_fake[1]


def test_cached_judge_agrees_with_torch(export_cache, tmp_path, monkeypatch):
    fine_tuned = models.load()
    fine_tuned.head.bias.data[0] += 1
    save_checkpoint(tmp_path / "fine_tuned.pt", fine_tuned)
    exported_judge = Judge(tmp_path / "fine_tuned.pt", "cpu")
    cached_judge = Judge(tmp_path / "fine_tuned.pt", "cpu")
    torch_judge = Judge(fine_tuned, "cpu")
    monkeypatch.setattr(torch_judge, "accelerate", lambda _: None)
    assert len(list(export_cache.glob("*.zip"))) == 1
    p_fake = [judge.predict(PORTRAIT).p_fake[0] for judge in (exported_judge, cached_judge, torch_judge)]
    assert p_fake[0] == p_fake[1] == pytest.approx(p_fake[2], abs=1e-4)
    assert cached_judge.name == torch_judge.name


def test_first_verdict_imports_no_slow_library_and_sends_no_telemetry(export_cache):
    program = f"""
import os, sys
from red.cli import main
def check_telemetry(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.addaudithook(check_telemetry)
main(["predict", {str(PORTRAIT)!r}, "--device", "cpu"])
print({{"onnxruntime", "timm", "torchvision", "torch._dynamo", "scipy", "sklearn"}} & set(sys.modules))
"""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.splitlines()[-1] == "{'onnxruntime'}"


def test_cascade_finds_the_faces_of_facenet_pytorch():
    from facenet_pytorch import MTCNN

    group = Image.new("RGB", (331, 187), "grey")
    faces = [open_image(PORTRAIT), *load_example_faces()]
    for face, side, left in zip(faces, (150, 40, 64, 100), (-30, 120, 165, 245)):
        group.paste(face.resize((side, side)), (left, 10))
    boxes, confidences, landmarks = run_mtcnn(np.asarray(group), 20)
    expected = MTCNN(select_largest=False, device="cpu").detect(group, landmarks=True)
    assert len(boxes) >= 3
    for values, expected_values in zip((boxes, confidences, landmarks), expected):
        np.testing.assert_allclose(values, expected_values.astype(float), atol=0.01)
