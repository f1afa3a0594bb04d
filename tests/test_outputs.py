"""File ownership, single-file outputs, the cache, and escaping in LaTeX and PDF."""

import json
import re
import shutil
import stat
import sys
import tempfile
import unicodedata
from contextlib import chdir, suppress
from pathlib import Path

import pandas as pd
import pytest
from conftest import PORTRAIT, ROOT, TINY_SETTINGS, format_flags, run_cli, run_cli_expecting_error
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pypdf import PdfReader

from red.errors import OutputConflictError, RedError
from red.files import get_cache_directory, read_csv, write_text
from red.files.cache import create_scratch_directory, read_cached_values, write_cached_values
from red.files.ownership import check_output_path, prepare_output_directory
from red.predict.output import EMPTY_ROW, open_row_file
from red.reporting.formatting import format_latex
from red.reporting.pdf import COVERED_CHARACTER, compile_pdf, escape_missing_glyphs
from red.runs.records import read_record
from red.runs.stages import Stage, run_stage

ROW = EMPTY_ROW | {"path": "a.jpg", "verdict": "real", "p_fake": 0.01}
USER_CONTENT = b"written by the user\n"


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("RED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def commands(checkpoint, faces):
    source = ["--data", faces, "--outdir", "out"]
    return {
        "train": ["train", *format_flags(**TINY_SETTINGS | {"epochs": 1}), *source],
        "eval": ["eval", checkpoint, "--no-attack", *source],
        "explain": ["explain", checkpoint, "--explain-samples", 2, *source],
        "merge": ["paper", ROOT / "paper/results", "--merge-into", "out"],
        "predict": ["predict", PORTRAIT, "--checkpoint", checkpoint, "--out", "out/rows.csv"],
    }


@pytest.fixture(scope="module")
def finished_directories(commands, tmp_path_factory):
    directories = {name: tmp_path_factory.mktemp(name) / "out" for name in commands}
    for name, arguments in commands.items():
        with chdir(directories[name].parent):
            run_cli(*arguments)
    return directories


@pytest.mark.parametrize("name", ["train", "eval", "explain", "merge", "predict"])
@settings(
    max_examples=3, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_no_command_changes_a_file_that_red_did_not_write(
    name, commands, finished_directories, monkeypatch, data
):
    finished = finished_directories[name]
    file_names = sorted(file.name for file in finished.glob("[!.]*.*"))
    user_names = data.draw(st.sets(st.sampled_from(file_names), min_size=1, max_size=2))
    monkeypatch.setattr("red.runs.stages.get_code_version", lambda: "changed")  # finished stages are stale
    for is_rerun in (False, True):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            if is_rerun:
                shutil.copytree(finished, "out")
            Path("out").mkdir(exist_ok=True)
            user_files = [Path("out", user_name) for user_name in (*user_names, "notes.txt")]
            for file in user_files:
                file.write_bytes(USER_CONTENT)
            with suppress(SystemExit):
                run_cli(*commands[name])
            assert {file.read_bytes() for file in user_files} == {USER_CONTENT}


@pytest.mark.parametrize("name", ["notebooks/01_data.ipynb", "notebooks/config.yaml"])
def test_reproduce_keeps_user_notebooks(name, faces):
    Path("out/notebooks").mkdir(parents=True)
    Path("out", name).write_bytes(USER_CONTENT)
    assert name in run_cli_expecting_error(
        "reproduce", "--profile", "demo", *format_flags(**TINY_SETTINGS, data=faces, outdir="out")
    )
    assert Path("out", name).read_bytes() == USER_CONTENT


@pytest.mark.parametrize("name", ["figures/figure1.png", "tables/table1.tex"])
def test_paper_keeps_user_files_in_a_run_directory(name, finished_directories):
    shutil.copytree(finished_directories["train"], "run")
    shutil.copytree(ROOT / "paper/results", "run/results")
    Path("run", name).parent.mkdir()
    Path("run", name).write_bytes(USER_CONTENT)
    assert name in run_cli_expecting_error("paper", "run/results")
    assert Path("run", name).read_bytes() == USER_CONTENT


def test_a_moved_output_directory_keeps_its_record():
    prepare_output_directory(Path("old"))
    write_text("old/tables/a.md", "first")
    Path("old").rename("new")
    write_text("new/tables/a.md", "second")
    assert Path("new/tables/a.md").read_text() == "second"


def test_released_outputs_are_backed_up_before_replacement():
    shutil.copytree(ROOT / "paper/results", "results", ignore=shutil.ignore_patterns(".red-*"))
    prepare_output_directory(Path("results"))
    Path("results/table2.csv").write_bytes(USER_CONTENT)
    write_text("results/runs.csv", "new")
    write_text("results/table2.csv", "new")
    (backup,) = Path("results/.red-backup").glob("*/table2.csv")
    assert backup.read_bytes() == USER_CONTENT


def test_an_output_of_another_kind_is_not_replaced():
    with open_row_file(Path("rows.csv")) as file:
        file.add([ROW])
    with pytest.raises(OutputConflictError):
        check_output_path(Path("rows.csv"), ".csv benchmark")


def test_predict_replaces_only_its_unchanged_outputs_and_only_on_success(checkpoint):
    options = ["--checkpoint", checkpoint, "--out", "rows.csv", "--report", "report.pdf"]
    run_cli("predict", PORTRAIT, *options)
    run_cli("predict", PORTRAIT, *options, "--note", "second run")
    assert "second run" in PdfReader("report.pdf").pages[0].extract_text()
    expected = {file.name: file.read_bytes() for file in Path().iterdir()}
    assert set(expected) == {"rows.csv", "report.pdf"}
    run_cli_expecting_error("predict", "typo", *options)
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == expected
    Path("report.pdf").write_bytes(expected["report.pdf"] + b"% annotation\n")
    assert "has changed since" in run_cli_expecting_error("predict", PORTRAIT, *options)


def test_a_concurrent_run_with_the_same_output_is_rejected(checkpoint):
    with open_row_file(Path("rows.csv")) as file:
        assert "Another run" in run_cli_expecting_error(
            "predict", PORTRAIT, "--checkpoint", checkpoint, "--out", "rows.csv"
        )
        file.add([ROW])
    assert list(read_csv("rows.csv").path) == ["a.jpg"]


def test_an_interrupted_run_keeps_both_earlier_and_new_rows():
    with open_row_file(Path("rows.json")) as file:
        file.add([ROW])
        file.add([ROW])
    with pytest.raises(KeyboardInterrupt), open_row_file(Path("rows.json")) as file:
        file.add([ROW])
        raise KeyboardInterrupt
    assert json.loads(Path("rows.json").read_bytes()) == [ROW, ROW]
    assert json.loads(Path("rows.partial.json").read_bytes()) == [ROW]


def test_json_stays_parseable_on_a_full_disk():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_row_file(Path("rows.json")) as file:
        file.add([ROW])
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.path.stat().st_size + 40, limits[1]))
        try:
            with pytest.raises(RedError, match="Cannot write"):
                file.add([ROW])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads(Path("rows.json").read_bytes()) == [ROW]
    check_output_path(Path("rows.json"), "table of verdicts")


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX modes")
def test_the_cache_is_private_and_can_be_cleared(cache_root, capsys):
    crop = get_cache_directory("crops-2") / "ab/face.png"
    write_text(crop, "face")
    assert stat.S_IMODE(crop.stat().st_mode) == 0o600
    assert stat.S_IMODE(get_cache_directory("crops-2").stat().st_mode) == 0o700
    (cache_root / "user").mkdir()
    run_cli("cache")
    assert "crops-2" in capsys.readouterr().out and crop.exists()
    run_cli("cache", "--clear")
    assert [path.name for path in cache_root.iterdir()] == ["user"]


def test_scratch_of_a_killed_run_is_removed(cache_root):
    with create_scratch_directory() as active:
        orphan = active.with_name("red-killed")
        orphan.mkdir()
        (orphan / ".lock").touch()
        (orphan / "0.jpg").touch()
        with create_scratch_directory():
            assert active.exists() and not orphan.exists()


def test_an_unwritable_cache_falls_back(cache_root, faces):
    cache_root.write_text("not a directory")
    run_cli("train", *format_flags(**TINY_SETTINGS | {"epochs": 1}, data=faces, outdir="run"))
    assert Path("run/best.pt").exists()


def test_a_corrupt_cache_database_is_a_miss(cache_root):
    (get_cache_directory("index") / "a.sqlite").write_text("not a database")
    write_cached_values("a.sqlite", {"key": "value"})
    assert read_cached_values("a.sqlite", ["key"]) == {}


@pytest.mark.parametrize(
    "arguments, expected_flags",
    [("predict a.jpg", []), ("eval a.pt", ["--eval-batch-size"])],
)
def test_out_of_memory_names_only_flags_of_the_command(arguments, expected_flags, monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr("red.predict.Judge", raise_memory_error)
    monkeypatch.setattr("red.cli.evaluation.open_experiment", raise_memory_error)
    message = run_cli_expecting_error(*arguments.split())
    assert "Out of memory" in message and re.findall(r"--[a-z-]+", message) == expected_flags


def test_latex_rows_never_start_with_an_optional_argument():
    latex = format_latex(pd.DataFrame({"[unit]": ["[a]", "*b", " [c]"], "n": ["1 [0, 2]"] * 3}))
    assert not re.search(r"(?m)^\s*[\[*]", latex)
    assert "{[}a] & 1 [0, 2]" in latex and "{*}b" in latex


def test_the_pdf_has_a_glyph_for_every_unescaped_character():
    names = "Nguyễn Thị Phượng, Ștefan Țurcanu"
    assert escape_missing_glyphs(unicodedata.normalize("NFD", names)) == names
    covered = " ".join(filter(COVERED_CHARACTER.match, map(chr, range(32, 0x3000))))
    for text, expected_missing in ((covered, False), ("脸", True)):
        with compile_pdf(
            '#for c in json("text.json").split(" ") [#c #strong(c)\\ ]', Path("a.pdf")
        ) as directory:
            (directory / "text.json").write_text(json.dumps(text))
        content = b"".join(page.get_contents().get_data() for page in PdfReader("a.pdf").pages)
        assert (rb"(\000\000" in content) == expected_missing  # glyph 0 is the missing-glyph box


def test_a_failed_stage_keeps_earlier_results_and_a_finished_one_removes_only_stale_outputs(
    tiny, monkeypatch
):
    stage = Stage("eval", tiny(), {}, ["metrics.csv"], ["roc.csv", "adversarial"])
    with run_stage(stage, Path("out")):
        for name in ("metrics.csv", "roc.csv", "adversarial/0.png"):
            write_text(Path("out", name), "first")
    Path("out/adversarial/notes.txt").write_bytes(USER_CONTENT)
    monkeypatch.setattr("red.runs.stages.get_code_version", lambda: "changed")
    with pytest.raises(KeyboardInterrupt), run_stage(stage, Path("out")):
        raise KeyboardInterrupt
    assert read_record(Path("out"), "eval")["done"] and Path("out/roc.csv").read_text() == "first"
    with run_stage(stage, Path("out")):
        write_text("out/metrics.csv", "second")
    assert {file.name for file in Path("out").rglob("[!.]*.*")} == {"eval.json", "metrics.csv", "notes.txt"}
