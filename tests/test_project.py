"""The checkout itself: the export, the docs, the committed results and the wheel."""

import importlib
import os
import re
import shutil
import subprocess
import symtable
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
import torch
from conftest import (
    ROOT,
    TINY_SETTINGS,
    format_flags,
    run_cli,
    run_cli_expecting_error,
    run_cli_in_subprocess,
)
from fork_server import CONTEXT, run_python
from matplotlib import cbook
from pypdf import PdfReader
from run_notebooks import list_notebooks

from red.attacks import survives
from red.bench.baselines import run_pgd_baseline
from red.config.parameters import PARAMETER_NAMES
from red.config.settings import Config
from red.data.synthetic import write_faces
from red.device.distributed import use_seed
from red.device.precision import get_half_dtype
from red.files import read_csv

BIN = Path(sys.executable).parent


def read_manual():
    return "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


def read_files(directory, pattern):
    return {
        path.relative_to(directory).as_posix(): path.read_text("utf-8") for path in directory.glob(pattern)
    }


def find_stale_exports(export_root, checkout_root):
    exported = read_files(export_root, "red/**/*.py")
    committed = read_files(checkout_root, "red/**/*.py")
    names = (exported | committed).keys() - {"red/__init__.py", "red/__main__.py", "red/_modidx.py"}
    return sorted(name for name in names if exported.get(name) != committed.get(name))


def test_no_source_notebook_is_skipped():
    tracked = subprocess.check_output(["git", "ls-files", "nbs/*.ipynb"], cwd=ROOT, text=True).splitlines()
    assert len(tracked) > 100
    assert {(ROOT / name).resolve() for name in tracked} <= set(list_notebooks())
    assert [name for name in tracked if re.search(r"/([_.]|runs/)", name)] == []  # what `make export` skips


def test_the_export_is_current(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns("runs", ".*"))
    shutil.copy(ROOT / "settings.ini", tmp_path)
    subprocess.run([BIN / "nbdev_export"], cwd=tmp_path, check=True)
    assert find_stale_exports(tmp_path, ROOT) == [], "run `make export`"
    edited = tmp_path / "red/data/splits.py"
    edited.write_text(edited.read_text("utf-8") + "# edited by hand\n", "utf-8")
    assert find_stale_exports(tmp_path, ROOT) == ["red/data/splits.py"]


def test_ruff_and_mypy_reach_every_package(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    packages = [file.parent.relative_to(ROOT) for file in (ROOT / "red").rglob("__init__.py")]
    for package in packages:
        (tmp_path / package).mkdir(parents=True, exist_ok=True)
        (tmp_path / package / "__init__.py").write_text("edited: int = undefined\n")
    for arguments in (["ruff", "check", "--output-format=concise", "."], ["mypy", "red"]):
        output = subprocess.run(
            [BIN / arguments[0], *arguments[1:]], cwd=tmp_path, capture_output=True, text=True
        ).stdout
        assert len(packages) > 10 and all(str(package / "__init__.py") in output for package in packages)


def test_the_top_level_has_few_notebooks_and_modules():
    assert len(list((ROOT / "nbs").glob("*.ipynb"))) == 11 and len(list((ROOT / "red").glob("*.py"))) <= 15


def test_no_variable_of_a_stage_notebook_is_mistaken_for_a_parameter():
    paths = sorted((ROOT / "nbs").glob("0[1-7]_*.ipynb"))
    assert len(paths) == 7
    for path in paths:
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        sources = [cell.source for cell in cells if "parameters" not in cell.metadata.get("tags", [])]
        names = symtable.symtable("\n".join(sources), path.name, "exec").get_identifiers()
        assert not PARAMETER_NAMES.intersection(names), path.name


def test_the_documented_names_are_in_dunder_all():
    pages = read_manual()
    names = set(re.findall(r"\b(red(?:\.\w+)+)\.(\w+)\(", pages))
    assert {("red.explain", "saliency"), ("red.runs", "read_csv")} <= names
    assert [name for module, name in names if name not in importlib.import_module(module).__all__] == []


RESOLVE_NAMES = """
import os, sys
import red
for name in sys.argv[1:]:
    if os.fork() == 0:
        try:
            eval(name)
        except Exception as error:
            print(name, repr(error), flush=True)
        os._exit(0)
    os.wait()
"""


def test_import_red_resolves_every_documented_name():
    pages = read_manual()
    names = sorted(set(re.findall(r"(?<![\w./-])red(?:\.\w+){2,}", pages)))
    assert "red.predict.calibration.calibrate" in names
    names_by_module = {}
    for name in [*names, "red.models.absent"]:
        names_by_module.setdefault(name.rpartition(".")[0], []).append(name)
    expressions = [",".join(group) for group in names_by_module.values()]
    process = run_python("-c", RESOLVE_NAMES, *expressions)
    assert process.returncode == 0, process.stderr
    (failure,) = process.stdout.splitlines()
    assert "has no attribute 'absent'" in failure


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    documented = dict(re.findall(r"^\| `(\w+)` \|.*\| (.+) \|$", page, re.M))
    assert documented == {name: field.description for name, field in Config.model_fields.items()}


def test_the_examples_of_extending_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S)
    assert len(blocks) >= 4
    exec("\n".join(blocks), {"__name__": __name__})


def test_make_paper_works_in_a_fresh_clone():
    for name in ("paper", "figures"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns(".red-*"))
    Path("paper/tables/table2.md").write_text("stale")
    run_cli("paper", "paper/results", "--figures", "figures")
    assert "ResNet-50" in Path("paper/tables/table2.md").read_text("utf-8")


@pytest.mark.usefixtures("real_charts")
def test_the_committed_tables_follow_from_the_results(tmp_path):
    run_cli("paper", ROOT / "paper/results", "--outdir", tmp_path)
    generated = read_files(tmp_path / "tables", "*.md")
    committed = read_files(ROOT / "paper/tables", "*.md")
    assert committed
    assert committed.items() <= generated.items()
    quoted_tables = re.findall(r"<!-- (\w+) -->\n(.*?)<!-- /\1 -->", read_manual(), re.S)
    assert quoted_tables
    for name, text in quoted_tables:
        assert text == generated[f"{name}.md"]


@pytest.fixture(scope="module")
def wheel_environment(tmp_path_factory):
    """Return the environment of a user who has the wheel, no checkout and no network."""
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", directory, ROOT], check=True
    )
    shutil.unpack_archive(next(directory.glob("*.whl")), directory / "site", "zip")
    environment = os.environ | {"PYTHONPATH": str(directory / "site"), "HF_HUB_OFFLINE": "1"}
    package_path = subprocess.check_output(
        [sys.executable, "-c", "import red; print(red.__file__)"], env=environment, cwd=directory
    )
    assert package_path.decode().startswith(str(directory))
    return environment


def test_the_wheel_reproduces_and_continues_after_a_failed_run(wheel_environment, faces, tmp_path):
    settings = TINY_SETTINGS | {"model": "resnet50,nonesuch", "data": faces, "sweep": 8}
    settings |= {"eval_pgd_steps": 2, "explain_samples": 2}
    process = run_cli_in_subprocess(
        "reproduce",
        "--profile",
        "demo",
        *format_flags(**settings, outdir="o{u}t"),
        env=wheel_environment,
        cwd=tmp_path,
    )
    assert process.returncode == 1 and process.stderr.splitlines()[-1].startswith(
        "red: nonesuch was not run. Unknown model"
    )
    assert "resnet50 epoch 2" in process.stderr and "not run" in process.stdout and "96.64" in process.stdout
    assert "ResNet-50" in PdfReader(tmp_path / "o{u}t/report.pdf").pages[0].extract_text()
    assert len(list((tmp_path / "o{u}t/figures").glob("figure[123].p[dn][fg]"))) == 6
    assert (tmp_path / "o{u}t/results/table2.csv").read_text().splitlines()[::2] == [
        "model,best_epoch,accuracy,f1,auc",
        "nonesuch,,,,",
    ]


def test_the_wheel_predicts_on_a_photograph(wheel_environment, tmp_path):
    shutil.copy(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), tmp_path / "photo.jpg")
    command = [sys.executable, "-m", "red", "predict", "photo.jpg", "--report", "evidence.pdf"]
    process = subprocess.run(command, env=wheel_environment, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and re.search(
        r"photo.jpg +(no sign of generation|unsure) ", process.stdout
    ), process.stderr


def test_papermill_rejects_a_mistyped_parameter(tmp_path):
    arguments = [BIN / "papermill", ROOT / "nbs/04_training.ipynb", "out.ipynb", "-p", "epocs", "3"]
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode and "did you mean 'epochs'" in process.stderr


@pytest.fixture
def forked_benchmarks(monkeypatch):
    """Start each side of a benchmark from the fork server; nbs/bench/timing.ipynb tests the spawning."""
    monkeypatch.setattr("red.bench.timing.multiprocessing", SimpleNamespace(get_context=lambda _: CONTEXT))


@pytest.mark.usefixtures("forked_benchmarks")
def test_the_benchmark_agrees_with_the_baselines(checkpoint, faces, capsys, monkeypatch):
    monkeypatch.setattr("red.models.checkpoints.BUNDLED_DETECTOR", checkpoint)
    has_mixed_precision = get_half_dtype(torch.device("cpu")) is not None
    run_cli(
        "bench",
        checkpoint,
        *format_flags(data=faces, repeats=1, device="cpu", max_samples=32, attack_samples=12),
    )
    assert capsys.readouterr().out.count(" True ") == 11 + has_mixed_precision


@pytest.mark.parametrize("seed", [0, 42])
def test_both_sides_of_the_benchmark_start_pgd_from_the_same_points(seed):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    x = torch.rand(5, 3, 4, 4)
    y = model(x).argmax(1)
    inputs = []
    model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach()))
    run_pgd_baseline(model, x, y, 8 / 255, seed)
    baseline_start = inputs[0]
    inputs.clear()
    with use_seed(seed):
        survives(model, x, y, 8 / 255)
    red_start = next(batch for batch in inputs if len(batch) == len(x))  # the model check comes first
    assert (baseline_start - x).abs().max() > 4 / 255
    torch.testing.assert_close(baseline_start, red_start)


@pytest.mark.usefixtures("forked_benchmarks")
def test_time_to_accuracy_measures_red_and_the_baseline(tmp_path):
    arguments = [
        "bench",
        "--data",
        write_faces(tmp_path / "faces", 7, size=32),
        "--no-pretrained",
        "--to-accuracy",
    ]
    assert "Write 0.95 for 95%" in run_cli_expecting_error(*arguments, 95)
    run_cli(*arguments, 0.01, "--out", tmp_path / "race.csv")
    row = read_csv(tmp_path / "race.csv").iloc[0]
    assert min(row.stock_accuracy, row.red_accuracy) >= 0.01 and not row.lower_bound
    assert row.ratio == pytest.approx(row.stock_s / row.red_s, rel=1e-4)
