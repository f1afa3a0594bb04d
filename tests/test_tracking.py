"""TensorBoard logs, training callbacks and `red runs`."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import run_cli, run_cli_expecting_error
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from red.config.experiments import get_run_directory
from red.errors import RedError
from red.files import read_csv
from red.runs.listing import list_runs
from red.training import train


@pytest.fixture(scope="module")
def make_config(tiny):
    return lambda **settings: tiny(**{"model": "spectral", "small": False, "max_samples": 16} | settings)


@pytest.fixture(scope="module")
def plain_run(make_config, tmp_path_factory):
    return train(make_config(epochs=3), tmp_path_factory.mktemp("plain")).parent


def read_curve(run_directory, tag):
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars(tag)
    return [event.step for event in events], [event.value for event in events]


def test_a_resumed_run_continues_its_curves_and_equals_an_untracked_one(make_config, plain_run):
    calls = []

    def interrupt_after_epoch_2(run_directory, history):
        calls.append([row["epoch"] for row in history])
        torch.rand(100)
        history[0]["accuracy"] = -1
        if len(history) == 2:
            raise KeyboardInterrupt

    cfg = make_config(epochs=3, tensorboard=True)
    with pytest.raises(KeyboardInterrupt):
        train(cfg, Path("run"), callbacks=[interrupt_after_epoch_2])
    assert read_curve(Path("run"), "train/loss")[0] == [1, 2]
    assert list_runs("run").state.tolist() == ["unfinished"]
    train(cfg, Path("run"), callbacks=[interrupt_after_epoch_2])
    assert calls == [[1], [1, 2], [1, 2, 3]]
    history = read_csv(plain_run / "history.csv")
    assert read_csv("run/history.csv").equals(history)
    steps, values = read_curve(Path("run"), "validation/auc")
    assert steps == [1, 2, 3]
    assert values == pytest.approx(history.auc.tolist())


def test_tensorboard_adds_curves_to_a_finished_run_without_training_it_again(make_config, plain_run):
    run_directory = shutil.copytree(plain_run, Path("run"))
    modification_time = (run_directory / "last.pt").stat().st_mtime_ns
    cfg = make_config(epochs=3, tensorboard=True)
    train(cfg, run_directory)
    assert (run_directory / "last.pt").stat().st_mtime_ns == modification_time
    assert read_curve(run_directory, "validation/loss")[0] == [1, 2, 3]
    assert get_run_directory(cfg) == get_run_directory(make_config(epochs=3))


def test_tensorboard_without_its_extra_fails_before_training(make_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(RedError, match="tensorboard extra"):
        train(make_config(tensorboard=True), Path("run"))
    assert not Path("run").exists()


def test_runs_lists_best_metrics_and_skips_other_directories(plain_run, capfd):
    assert "holds no run" in run_cli_expecting_error("runs")
    for name in ("runs/sweep/a", "runs/b", "runs/b/.red-backup/0"):
        shutil.copytree(plain_run, name)
    Path("runs/coco").mkdir()
    Path("runs/coco/train.json").write_text('{"images": []}')
    best_row = read_csv(plain_run / "history.csv").query("best").iloc[0]
    run_cli("runs")
    output = capfd.readouterr()
    lines = [line for line in output.out.splitlines() if "finished" in line]
    assert [line.split()[0] for line in lines] == ["runs/b", "runs/sweep/a"]
    expected_cells = [
        "3",
        str(best_row.epoch),
        *(f"{100 * best_row[name]:.2f}" for name in ("accuracy", "f1", "auc")),
    ]
    assert lines[0].split()[-5:] == expected_cells
    assert "Skipping runs/coco" in output.err
