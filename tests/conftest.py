import gc
import inspect
import os
from functools import wraps
from pathlib import Path
from unittest import mock

import pytest
from fork_server import ForkedPython, run_python
from matplotlib import cbook

from red.cli import main
from red.config import resolve
from red.process import tune_process

ROOT = Path(__file__).parent.parent
PORTRAIT = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
GENERATED_PORTRAIT = ROOT / "nbs/examples/generated_2.jpg"
TINY_SETTINGS = {
    "model": "resnet50",
    "small": True,
    "pretrained": False,
    "image_size": 32,
    "batch_size": 8,
    "epochs": 2,
    "lr": 0.003,
    "degrade": False,
    "amp": False,
    "device": "cpu",
}


def format_flags(**settings):
    """Return `settings` as command-line flags."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def run_cli_in_subprocess(*arguments, **options):
    """Run `red` in a subprocess of the fork server; `options` are `env` and `cwd`."""
    return run_python("-m", "red", *arguments, **options)


def run_cli(*arguments):
    """Run `red` in this process."""
    main(list(map(str, arguments)))


def run_cli_expecting_error(*arguments):
    """Run `red`, assert that it exits with a one-line error, and return that line."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    message = exit_info.value.code
    assert isinstance(message, str)
    assert "\n" not in message
    return message


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the million long-lived objects that the imports create."""
    tune_process()
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def seed_torch():
    """Seed torch's global generator, so that no result depends on chance or on the order of the tests."""
    import torch  # not at the top, since xdist's controller needs no torch

    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    seed_torch()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed_torch()


@pytest.fixture(scope="session", autouse=True)
def blank_charts():
    """Save each chart empty, at its size: rendering would otherwise be a third of the tests' time.

    The plotting code and the file writes still run. A test that looks inside a chart takes `real_charts`.
    """
    from red.reporting.plots import NotebookFigure

    save = NotebookFigure.save

    @wraps(save)
    def save_blank_chart(figure, *arguments, **options):
        return save(NotebookFigure(figure.get_size_inches()), *arguments, **options)

    with mock.patch.object(NotebookFigure, "save", save_blank_chart):
        yield


def render_charts():
    """Return a context in which charts are rendered, despite `blank_charts`."""
    from red.reporting.plots import NotebookFigure

    return mock.patch.object(NotebookFigure, "save", inspect.unwrap(NotebookFigure.save))


@pytest.fixture
def real_charts():
    with render_charts():
        yield


@pytest.fixture
def forked_kernels(monkeypatch):
    """Start Jupyter kernels from the fork server."""

    def launch_kernel(command, env=None, cwd=None, **_):
        return ForkedPython(command[command.index("-m") :], env, cwd)

    monkeypatch.setattr("jupyter_client.provisioning.local_provisioner.launch_kernel", launch_kernel)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["RED_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path_factory, monkeypatch):
    """Change to a working directory in which nothing has been trained."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    from red.data.synthetic import write_faces  # not at the top, since xdist's controller needs no torch

    return write_faces(tmp_path_factory.mktemp("faces"), 60, size=32)


@pytest.fixture(scope="session")
def tiny(faces):
    return lambda **settings: resolve(**TINY_SETTINGS | {"data": faces} | settings)


@pytest.fixture(scope="session")
def checkpoint(tiny, tmp_path_factory):
    from red.training import train

    return train(tiny(epochs=8), tmp_path_factory.mktemp("trained"))
