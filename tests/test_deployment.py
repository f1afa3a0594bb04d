"""`red export`, and the programs of docs/deployment.md."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from pathlib import Path

import onnx
import pytest
import torch
from conftest import run_cli, run_cli_expecting_error

import red
from red import models
from red.data.examples import load_example_faces
from red.device.onnx_sessions import OnnxNetwork
from red.models.checkpoints import save_checkpoint
from red.predict import Judge

PAGE = (Path(__file__).parents[1] / "docs/deployment.md").read_text("utf-8")
ONNX_PROGRAM, SERVER_PROGRAM = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.fixture(autouse=True)
def crop_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_example_faces()[0].save("crop.png")


def save_small_checkpoint(name, **calibration):
    torch.manual_seed(0)
    model = models.build(name, small=name != "spectral", pretrained=False, image_size=32).eval()
    model.set_classes(["real", "artificial", "deepfake"])
    model.head.bias.data[2] += 1
    model.metadata["calibration"] = {"slope": 2.0, "offset": -0.5, **calibration}
    save_checkpoint("model.pt", model)
    return model


@pytest.mark.parametrize("calibration", [{}, {"swap_slope": 0.5, "swap_offset": -1.0}])
def test_documented_program_computes_the_p_fake_of_red(calibration):
    save_small_checkpoint("resnet50", **calibration)
    run_cli("export", "model.pt", "--out", "detector.onnx")
    variables = {}
    exec(ONNX_PROGRAM, variables)
    expected = Judge("model.pt").predict("crop.png", aligned=True).p_fake[0]
    assert variables["p_fake"] == pytest.approx(expected, abs=1e-4)


def test_untraceable_model_exports_with_any_batch_size_and_no_local_path():
    model = save_small_checkpoint("spectral")
    run_cli("export", "model.pt", "--out", "model.onnx")
    content = Path("model.onnx").read_bytes()
    onnx.checker.check_model(content)
    x = torch.rand(3, 3, 32, 32)
    torch.testing.assert_close(OnnxNetwork(content).run_batch(x)[0], model(x), rtol=0, atol=1e-4)
    for package in (red, torch):
        assert str(Path(package.__file__).parent).encode() not in content


def test_export_overwrites_neither_a_foreign_file_nor_its_checkpoint():
    save_small_checkpoint("resnet50")
    Path("other.onnx").write_text("another program's model")
    assert "other.onnx" in run_cli_expecting_error("export", "model.pt", "--out", "other.onnx")
    assert "expected .onnx" in run_cli_expecting_error("export", "model.pt", "--out", "model.pt")
    assert Path("other.onnx").read_text() == "another program's model"


def test_documented_endpoint_returns_rows():
    variables = {}
    program, server_line = SERVER_PROGRAM.strip().rsplit("\n", 1)
    assert server_line == 'ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()'
    exec(program, variables)
    with ThreadingHTTPServer(("127.0.0.1", 0), variables["Handler"]) as server, ThreadPoolExecutor(1) as pool:
        server.timeout = 60
        rows = []
        for body in (Path("crop.png").read_bytes(), b"not an image"):
            pool.submit(server.handle_request)
            connection = HTTPConnection(*server.server_address, timeout=120)
            connection.request("POST", "/", body)
            rows += json.load(connection.getresponse())
    assert rows[0]["p_fake"] == pytest.approx(variables["judge"].predict("crop.png").p_fake[0], abs=1e-6)
    assert rows[1]["verdict"] == "error"
