"""Run discovery, resuming, the stage cache, publishing, and the run directories of earlier releases."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from conftest import PORTRAIT, ROOT, TINY_SETTINGS, format_flags, run_cli, run_cli_expecting_error
from fork_server import run_python
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from red import models
from red.data.alignment import detect_largest_face
from red.data.images import open_image
from red.errors import RedError
from red.evaluation import evaluate
from red.files import get_content_id, read_csv
from red.paper import reproduce
from red.paper.results import find_best_stage
from red.predict import predict
from red.runs.discovery import open_runs
from red.runs.listing import list_runs
from red.runs.records import read_record
from red.training import train, train_all


def read_notebook_with_parameters(name, **parameters):
    """Return the stage notebook `name`, with `parameters` appended to its parameters cell."""
    notebook = nbformat.read(ROOT / f"nbs/{name}.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    return notebook


def run_all_cells(name, repeat_count=1, **parameters):
    """Run the notebook `name` `repeat_count` times in one kernel, and return what it prints."""
    notebook = read_notebook_with_parameters(name, **parameters)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources * repeat_count]
    NotebookClient(notebook, kernel_manager_class=reproduce.CurrentInterpreterKernel).execute()
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)


@pytest.mark.usefixtures("forked_kernels")
def test_later_notebooks_use_the_latest_training(faces):
    run_all_cells("04_training", **TINY_SETTINGS, max_samples=16, data=str(faces))
    eval_output = run_all_cells("05_eval", repeat_count=2, data=str(faces), model="resnet50", attack=False)
    explain_output = run_all_cells("06_explain", explain_samples=2)
    (best,) = Path("runs").rglob("best.pt")
    assert "resnet50-32px-2epochs" in str(best)
    assert f"Scoring {best}" in eval_output
    assert f"Explaining {best}" in explain_output
    assert len(list(best.parent.glob("eval-*/metrics.csv"))) == 1
    assert len(list(best.parent.glob("*/fidelity.csv"))) == 1


@pytest.mark.usefixtures("forked_kernels")
def test_a_notebook_runs_twice_and_an_error_has_no_traceback():
    run_all_cells("03_attacks", repeat_count=2, eval_pgd_steps=1)
    with pytest.raises(CellExecutionError) as error_info:
        run_all_cells("01_data", data="nowhere")
    assert f"looked for {Path('nowhere').absolute()}" in str(error_info.value)
    assert "Traceback" not in str(error_info.value)


@pytest.mark.usefixtures("forked_kernels")
def test_reproduce_ignores_an_edited_parameters_cell(tmp_path, monkeypatch):
    nbformat.write(read_notebook_with_parameters("02_models", model="resnet18", epocs=1), "02_models.ipynb")
    monkeypatch.setattr(reproduce, "get_resource_path", lambda _: Path())
    with reproduce.start_kernel() as kernel:
        reproduce.run_notebook("02_models", tmp_path, kernel, profile="demo")
    assert list(read_csv("runs/demo/models.csv").model) == ["xception", "resnet50", "vit_b16"]


def test_another_model_or_more_epochs_gets_its_own_directory(faces, capfd):
    for overrides in ({}, {"model": "spectral", "small": False}, {"epochs": 3}):
        run_cli("train", *format_flags(**TINY_SETTINGS | overrides, max_samples=16, data=faces))
    stderr = capfd.readouterr().err
    directories = sorted(Path("runs").iterdir())
    assert [len(read_csv(directory / "history.csv")) for directory in directories] == [2, 3, 2]
    assert "Resuming after epoch 2" in stderr
    assert "spectral" in directories[2].name
    run_cli("eval", "--no-attack")
    assert [any(directory.glob("eval-*")) for directory in directories] == [False, True, False]


def test_raising_epochs_continues_a_run_in_its_outdir(faces, tmp_path):
    for epochs in (1, 3):
        run_cli(
            "train",
            *format_flags(
                **TINY_SETTINGS | {"epochs": epochs}, max_samples=16, data=faces, outdir=tmp_path / "flat"
            ),
        )
        run_cli("eval", tmp_path / "flat/last.pt", "--no-attack", "--outdir", tmp_path / "flat")
    assert read_record(tmp_path / "flat", "eval")["key"]["checkpoints"] == [
        get_content_id(tmp_path / "flat/last.pt")
    ]
    assert models.load(tmp_path / "flat/last.pt").metadata["epoch"] == 3
    arguments = [
        "train",
        *format_flags(
            **TINY_SETTINGS, max_samples=16, data=faces, schedule="cosine", outdir=tmp_path / "cosine"
        ),
    ]
    run_cli(*arguments)
    assert "last.pt with another --outdir" in run_cli_expecting_error(
        *(argument.replace("epochs=2", "epochs=4") for argument in arguments)
    )


def test_seeds_are_tabulated_and_merged_into_other_results(faces, tmp_path):
    run_cli("train", "--seeds", "1,2", *format_flags(**TINY_SETTINGS, data=faces, outdir="seeds"))
    run_cli("eval", "seeds", "--sweep", 8, "--eval-pgd-steps", 1)
    run_cli("paper")
    table = Path("seeds/tables/main_seeds.tex").read_text("utf-8")
    assert all(name in table for name in ("accuracy", "precision", "recall", "f1", "auc", "ari", r"$\pm$"))
    published = shutil.copytree(ROOT / "paper/results", tmp_path / "results")
    before = {file.name: read_csv(file) for file in published.glob("*.csv")}
    for _ in range(2):
        run_cli("paper", "seeds", "--merge-into", published)
    expected_row_counts = {"runs.csv": 2, "history.csv": 4, "provenance.csv": 4}
    for name, old in before.items():
        new = read_csv(published / name)
        is_merged = new.get("model", pd.Series("", new.index)).isin(["resnet50-seed1", "resnet50-seed2"])
        pd.testing.assert_frame_equal(
            new[~is_merged].reset_index(drop=True)[list(old)], old, check_dtype=False
        )
        if name in expected_row_counts:
            assert is_merged.sum() == expected_row_counts[name]


def test_the_base_name_is_recorded_and_migrated_from_release_0_2(tiny):
    train_all(tiny(epochs=0, outdir="out", runs={"a": {"seeds": [1, 2]}, "b-seed3": {"seed": 3}}))
    assert [run.base_name for run in open_runs("out", {}).runs] == ["a", "a", "b-seed3"]
    record_path = Path("out/a-seed1/train.json")
    record = json.loads(record_path.read_bytes())
    del record["base_name"]
    record_path.write_text(json.dumps(record))
    Path("out/a-seed2").rename("out/renamed")
    assert [run.base_name for run in open_runs("out", {}).runs] == ["a", "a", "b-seed3"]


def test_stale_results_are_recomputed_but_training_is_not(faces, tiny, tmp_path, monkeypatch, capfd):
    rows = pd.DataFrame(
        [(file, file.parent.name) for file in faces.glob("[rf]*/*.png")], columns=["path", "label"]
    )
    rows.to_csv("list.csv", index=False)
    cfg = tiny(data="list.csv", max_samples=16, attack=False)

    def train_and_evaluate():
        best = train(cfg, tmp_path / "run")
        evaluate([best], cfg, tmp_path / "eval")
        return best.stat().st_mtime_ns, (tmp_path / "eval/metrics.csv").stat().st_mtime_ns

    first = train_and_evaluate()
    assert train_and_evaluate() == first and "Reusing the finished eval stage" in capfd.readouterr().err
    rows.assign(generator=["a", "b"] * 60).to_csv("list.csv", index=False)
    second = train_and_evaluate()
    assert set(read_csv(tmp_path / "eval/families.csv").family) == {"all", "a", "b"}
    monkeypatch.setattr("red.runs.stages.get_code_version", lambda: "changed")
    (tmp_path / "run/last.pt").unlink()
    third = train_and_evaluate()
    assert first[0] == second[0] == third[0] and first[1] < second[1] < third[1]


def test_a_deleted_best_checkpoint_is_never_reported(tiny, tmp_path):
    train(tiny(epochs=1), tmp_path / "a").unlink()
    assert models.load(train(tiny(epochs=1), tmp_path / "a")).metadata["epoch"] == 1
    frozen = tiny(lr=1e-12, freeze=True)  # so that the first epoch stays the best
    train(frozen, tmp_path / "b").unlink()
    with pytest.raises(RedError, match="of epoch 1, is gone"):
        train(frozen, tmp_path / "b")


def test_a_command_takes_and_records_only_what_it_reads(checkpoint, faces, tmp_path):
    assert "--lr" in run_cli_expecting_error("audit", faces, "--lr", 1)
    assert "--sweep" in run_cli_expecting_error("train", "--sweep", 1)
    assert "--epochs can change nothing" in run_cli_expecting_error("eval", checkpoint, "--epochs", 3)
    run_cli("eval", checkpoint, "--profile", "quick", "--no-attack", "--outdir", tmp_path)
    assert "epochs" not in (tmp_path / "eval.json").read_text()


def test_paper_publishes_the_most_thorough_evaluation(checkpoint):
    shutil.copytree(checkpoint.parent, "run", ignore=shutil.ignore_patterns("eval-*"))
    run_cli("eval", "run", "--sweep", 8, "--eval-pgd-steps", 3)
    (expected,) = Path("run").glob("eval-*")
    for quick_flags in (["--no-attack"], ["--attack-samples", 4], ["--eval-pgd-steps", 1]):
        run_cli("eval", "run", "--sweep", 8, *quick_flags)
        assert find_best_stage("eval", Path("run"), open_runs("run", {}).runs) == expected


RELEASED_PROGRAM = """
import json, sys, red.cli, red.predict
for arguments in json.loads(sys.argv[1]):
    red.cli.main(arguments)
red.predict.predict(sys.argv[2]).to_csv("verdicts.csv")
"""


@pytest.mark.parametrize("commit, record_format", [("33cee5e", 1), ("3a07398", 2)])
def test_released_run_directories_open_with_the_same_scores(
    commit, record_format, faces, tmp_path, monkeypatch
):
    monkeypatch.setattr("red.attacks.fallback.SQUARE_QUERIES", 10)
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "red", "paper/report.typ"])
    subprocess.run(["tar", "x", "-C", tmp_path], input=archive, check=True)
    commands = [
        ["train", *format_flags(**TINY_SETTINGS | {"model": "vit_b16"}, data=faces, outdir="old")],
        ["eval", "old/best.pt", *format_flags(data=faces, sweep=8, eval_pgd_steps=2, outdir="old")],
        ["explain", "old/best.pt", *format_flags(data=faces, explain_samples=2, outdir="old")],
    ]
    released_commands = [*commands, ["paper", "old"]] if record_format == 2 else commands
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    crop_path = tmp_path / "crop.png"  # the releases' face detectors give slightly different landmarks
    detect_largest_face(open_image(PORTRAIT)).crop.save(crop_path)
    process = run_python("-c", RELEASED_PROGRAM, json.dumps(released_commands), crop_path, env=environment)
    assert process.returncode == 0, process.stderr
    assert json.loads(Path("old/train.json").read_text())["format"] == record_format
    released_weights = Path("old/best.pt").read_bytes()
    released_scores = read_csv("old/predictions.csv").query("attack == 'none'").set_index("path").p_fake
    assert released_scores.nunique() > len(released_scores) / 2
    assert list_runs(Path("old")).state.tolist() == ["finished"]

    run_cli("eval", "old/best.pt", "--no-attack", *format_flags(data=faces, outdir="rescored"))
    scores = read_csv("rescored/predictions.csv").query("attack == 'none'").set_index("path").p_fake
    assert scores.to_dict() == pytest.approx(released_scores.to_dict(), abs=1e-5)

    run_cli("paper", "old")
    for arguments in commands:
        run_cli(*arguments)
    assert Path("old/best.pt").read_bytes() == released_weights
    assert read_record(Path("old"), "eval")["started"] > Path("verdicts.csv").stat().st_mtime
    run_cli(*(argument.replace("epochs=2", "epochs=3") for argument in commands[0]))
    assert list(read_csv("old/history.csv").epoch) == [1, 2, 3]

    expected = read_csv("verdicts.csv")
    actual = predict(crop_path, checkpoint=tmp_path / "red/weights/detector.pt")
    assert actual.p_fake[0] == pytest.approx(expected.p_fake[0], rel=1e-4)
    assert actual.verdict[0] == expected.verdict[0]
