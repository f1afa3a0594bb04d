"""Detectors given as module:factory, as a .pt2 archive or as an ONNX file."""

import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from conftest import PORTRAIT, run_cli, run_cli_expecting_error
from torch import nn

from red import models
from red.data.synthetic import write_faces
from red.errors import RedError
from red.explain import saliency
from red.files import read_csv
from red.models.detector import compute_p_fake
from red.models.external import has_gradients

IMPORT_FLAGS = ["--mean", 0.5, "--std", 0.5, "--fake", 0, "--out", "imported.pt"]
FACTORY_CODE = """
import red, torch
from torch import nn

def create_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 1))

def create():
    module = create_module()
    module[3].bias.data += float(open("bias.txt").read())
    return red.models.wrap(module, image_size=16, mean=0.5, std=0.5, fake=0)
"""


@pytest.fixture(scope="module")
def few_faces(tmp_path_factory):
    return write_faces(tmp_path_factory.mktemp("few_faces"), 3, size=32)


def sample_images(count, size=16):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def factory_file(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("bias.txt").write_text("0")
    Path("my_networks.py").write_text(FACTORY_CODE)
    yield Path("my_networks.py")
    sys.modules.pop("my_networks", None)


def test_a_factory_is_evaluated_again_when_a_file_that_it_reads_changes(factory_file, few_faces):
    scores = []
    for bias in ("0", "3"):
        Path("bias.txt").write_text(bias)
        run_cli("eval", "my_networks:create", "--data", few_faces, "--no-attack", "--outdir", "scores")
        predictions = read_csv("scores/predictions.csv").query("attack == 'none'")
        scores.append(predictions.score_fake.to_numpy())
    assert scores[1] == pytest.approx(scores[0] + 3, abs=1e-4)
    assert set(predictions.model) == {"my_networks.create"}
    assert json.loads(Path("scores/eval.json").read_text())["command"].startswith(
        "red eval my_networks:create "
    )


def test_a_factory_file_is_read_again_after_an_edit(factory_file):
    x = sample_images(2)
    before = models.load("my_networks.py:create")(x)[:, 1]
    factory_file.write_text(FACTORY_CODE.replace("fake=0", "real=0"))
    assert torch.allclose(models.load(f"{factory_file.absolute()}:create")(x)[:, 1], -before)


def test_predict_takes_a_factory(factory_file):
    Path("bias.txt").write_text("30")
    run_cli("predict", PORTRAIT, "--checkpoint", "my_networks.py:create", "--out", "verdicts.csv")
    assert read_csv("verdicts.csv").p_fake[0] > 0.99


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("my_networks:create_module", "Return red.models.wrap("),
        ("my_networks:absent", "has no function 'absent'"),
        ("absent_module:create", "Cannot import absent_module"),
        ("absent.py:create", "does not exist"),
    ],
)
def test_an_invalid_factory_is_explained(factory_file, few_faces, reference, message):
    assert message in run_cli_expecting_error("eval", reference, "--data", few_faces)


@pytest.mark.parametrize(("command", "setting"), [("calibrate", "beside"), ("train", "teacher")])
def test_a_setting_in_a_file_cannot_name_a_factory(few_faces, command, setting):
    Path("untrusted.py").write_text("open('executed', 'w').close()")
    Path("settings.yaml").write_text(f"{setting}: untrusted.py:create")
    models_argument = ["bundled:robust"] if command == "calibrate" else []
    message = run_cli_expecting_error(
        command, *models_argument, "--data", few_faces, "--config", "settings.yaml"
    )
    assert "not module:factory" in message
    assert not Path("executed").exists()


class SmallNetwork(nn.Module):
    def __init__(self, has_static_batch=False):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.head = nn.Linear(64, 1)
        self.head.bias.data += 30  # saturates the sigmoid
        self.scale = torch.tensor(2.0)
        self.has_static_batch = has_static_batch

    def forward(self, x):
        features = self.features(x * self.scale)
        features = features.reshape(len(x), -1) if self.has_static_batch else features.flatten(1)
        return self.head(features).sigmoid()


def export_network(net, batch_size=1, size=16, **options):
    torch.export.save(torch.export.export(net, (sample_images(batch_size, size),), **options), "net.pt2")


@pytest.fixture(scope="module")
def archive_entries(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "net.pt2"
    torch.export.save(torch.export.export(SmallNetwork().eval(), (sample_images(1),)), path)
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_archive(entries):
    with zipfile.ZipFile("net.pt2", "w") as archive:
        for name, content in entries.items():
            archive.writestr(f"net/{name}", content)


def test_a_pt2_archive_has_the_scores_gradients_and_heatmaps_of_its_module(archive_entries):
    write_archive(archive_entries)
    assert "red import net.pt2 --mean" in run_cli_expecting_error("eval", "net.pt2", "--data", "demo")
    assert "Pass --mean" in run_cli_expecting_error("import", "net.pt2", "--fake", 0, "--out", "imported.pt")
    assert "16 pixels only" in run_cli_expecting_error("import", "net.pt2", *IMPORT_FLAGS, "--image-size", 32)
    run_cli("import", "net.pt2", *IMPORT_FLAGS)
    imported = models.load("imported.pt")
    wrapped = models.wrap(SmallNetwork(), 16, 0.5, 0.5, fake=0)
    x = sample_images(5).requires_grad_()
    assert torch.allclose(imported(x), wrapped(x))
    gradients = [torch.autograd.grad(model(x).sum(), x)[0] for model in (imported, wrapped)]
    assert gradients[0].any()
    assert torch.allclose(*gradients)
    assert torch.allclose(saliency(imported, x.detach(), "gradcam"), saliency(wrapped, x.detach(), "gradcam"))


def test_a_pt2_archive_with_a_static_batch_takes_any_number_of_images():
    net = SmallNetwork(has_static_batch=True).eval()
    net.head.bias.data.zero_()
    export_network(net, batch_size=2)
    run_cli("import", "net.pt2", *IMPORT_FLAGS)
    x = sample_images(5)
    imported = models.load("imported.pt")
    assert torch.allclose(compute_p_fake(imported(x)), net(2 * x - 1)[:, 0], atol=1e-5)
    assert has_gradients(imported)


def test_a_pt2_transformer_with_a_dynamic_batch_keeps_its_scores():
    net = timm.create_model("test_vit", img_size=32, depth=1, num_classes=2).eval()
    export_network(net, batch_size=2, size=32, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    run_cli("import", "net.pt2", *IMPORT_FLAGS)
    x = sample_images(3, 32)
    assert torch.allclose(models.load("imported.pt")(x), net(2 * x - 1).flip(1), atol=1e-5)


def test_a_pt2_archive_in_training_mode_is_an_error():
    export_network(SmallNetwork(), batch_size=2)
    assert "Call model.eval()" in run_cli_expecting_error("import", "net.pt2", *IMPORT_FLAGS)


class FileCreator:
    def __reduce__(self):
        return open, ("executed", "w")


def test_code_in_a_pt2_archive_is_not_run(archive_entries):
    payload = pickle.dumps(FileCreator())
    program = json.loads(archive_entries["models/model.json"])
    program["guards_code"] = ["open('executed', 'w')"]
    entries = archive_entries | {
        "data/sample_inputs/model.pt": payload,
        "models/model.json": json.dumps(program),
    }
    write_archive(entries)
    run_cli("import", "net.pt2", *IMPORT_FLAGS)
    config_name = "data/weights/model_weights_config.json"
    config = json.loads(entries[config_name])
    config["config"]["head.bias"] |= {"use_pickle": True, "path_name": "payload"}
    write_archive(entries | {config_name: json.dumps(config), "data/weights/payload": payload})
    assert "pickled object" in run_cli_expecting_error("import", "net.pt2", *IMPORT_FLAGS)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "target",
    ["torch.load", "torch.ops.aten.from_file.default", "torch.ops.aten.save.default", "_operator.call"],
)
def test_a_graph_may_call_tensor_operators_only(archive_entries, target):
    write_archive(archive_entries)
    run_cli("import", "net.pt2", *IMPORT_FLAGS)
    content = torch.load("imported.pt")
    content["spec"]["origin"]["config"]["nodes"][0]["target"] = target
    torch.save(content, "edited.pt")
    with pytest.raises(RedError, match="tensor operators of ATen only"):
        models.load("edited.pt")


@pytest.mark.parametrize("name", ["net.pt2", "net.onnx"])
@pytest.mark.parametrize("content", [b"", b"\xff not a model"])
def test_a_damaged_graph_is_an_error(name, content):
    Path(name).write_bytes(content)
    assert name in run_cli_expecting_error("import", name, *IMPORT_FLAGS)


WEIGHTS = np.random.default_rng(0).normal(size=(3, 3)).astype("float32")


def make_onnx_model(batch_size="N", **metadata):
    """Return a graph that maps the mean colour of 16×16 images to three logits."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        colours (float[{batch_size}, 3, 16, 16] images) => (float[{batch_size}, 3] logits) {{
            mean = ReduceMean <axes = [2, 3], keepdims = 0> (images)
            logits = MatMul (mean, weights)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    onnx.helper.set_model_props(model, {f"red.{key}": value for key, value in metadata.items()})
    return model


EXPORT_METADATA = {
    "format": "1",
    "classes": '["real", "fake", "deepfake"]',
    "preprocessing": '{"image_size": 16, "interpolation": "bicubic"}',
    "align": "false",
}


def test_an_onnx_file_with_external_data_and_a_static_batch_is_imported(faces):
    onnx.save(
        make_onnx_model(2), "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0
    )
    assert "red import net.onnx --mean" in run_cli_expecting_error("eval", "net.onnx", "--data", faces)
    run_cli("import", "net.onnx", *IMPORT_FLAGS)
    Path("net.data").unlink()
    x = sample_images(5)
    expected = ((2 * x - 1).mean((2, 3)) @ torch.from_numpy(WEIGHTS)).softmax(1)[:, 0]
    assert torch.allclose(compute_p_fake(models.load("imported.pt")(x)), expected, atol=1e-5)
    assert "no trainable parameters" in run_cli_expecting_error(
        "train", "--model", "imported.pt", "--data", faces
    )


def test_an_exported_onnx_file_needs_no_flags_and_gets_only_the_black_box_attack(
    few_faces, capsys, monkeypatch
):
    monkeypatch.setattr("red.evaluation.adversarial.SQUARE_QUERIES", 5)
    onnx.save(make_onnx_model(**EXPORT_METADATA), "net.onnx")
    model = models.load("net.onnx")
    x = sample_images(2)
    expected = 1 - (x.mean((2, 3)) @ torch.from_numpy(WEIGHTS)).softmax(1)[:, 0]
    assert torch.allclose(compute_p_fake(model(x)), expected, atol=1e-5)
    assert model.preprocessing.interpolation == "bicubic"
    run_cli("eval", "net.onnx", "--data", few_faces, "--sweep", 8, "--outdir", "scores")
    assert read_csv("scores/metrics.csv").query("attack == 'worst'").attacks.tolist() == ["square5"]
    assert "gradient" in capsys.readouterr().out


@pytest.mark.parametrize("location", ["../private.bin", "link.bin", "{directory}/private.bin"])
def test_onnx_external_data_cannot_leave_the_directory(location):
    Path("private.bin").write_bytes(WEIGHTS.tobytes())
    Path("model").mkdir()
    Path("model/link.bin").symlink_to(Path("private.bin").absolute())
    model = make_onnx_model(**EXPORT_METADATA)
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(directory=Path.cwd())
    )
    model.graph.initializer[0].ClearField("raw_data")
    Path("model/net.onnx").write_bytes(model.SerializeToString())
    assert "Cannot read the external data" in run_cli_expecting_error(
        "import", "model/net.onnx", *IMPORT_FLAGS
    )
    with pytest.raises(RedError, match="keeps data in other files"):
        models.load("model/net.onnx")
