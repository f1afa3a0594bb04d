"""The scorecard: its protocol, corruptions, files of scores, subgroups and output for a paper."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import PORTRAIT, ROOT, run_cli, run_cli_expecting_error
from PIL import Image
from pypdf import PdfReader
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from red import models
from red.config import resolve
from red.data.graded_corruptions import GRADED_CORRUPTIONS, SEVERITIES
from red.data.manifest import build_manifest
from red.data.synthetic import write_faces
from red.errors import RedError
from red.evaluation import corrupted_inference, evaluate
from red.evaluation.holdout import crop_as_trained, select_held_out
from red.evaluation.inference import Scorer
from red.evaluation.subgroups import summarize_gaps
from red.files import read_csv
from red.reporting.latex import escape_latex, format_preview
from red.scorecard import outputs, protocol, scorecard, scoring
from red.scorecard.score_files import match_scores, read_score_file

CLEAN_ONLY = {"attack": False, "corruption_samples": 0, "explain_samples": 0}
MANIFEST = pd.DataFrame({"path": ["set/real/1.jpg", "set/fake/1.jpg", "set/fake/é.jpg"]})
MANIFEST["sha"] = ["a" * 64, "b" * 64, "c" * 64]
requires_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")


def compile_latex(file):
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", file.name]
    subprocess.run(command, cwd=file.parent, check=True)
    return "".join(page.extract_text() for page in PdfReader(file.with_suffix(".pdf")).pages)


def match_file(content, encoding="utf-8"):
    Path("scores.csv").write_text(content, encoding)
    (scores,) = read_score_file(Path("scores.csv")).values()
    return {sha[0]: round(expit(value), 2) for sha, value in match_scores("scores", scores, MANIFEST).items()}


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(outputs, "_plot_figures", lambda tables, title: {})


@pytest.fixture(scope="module")
def manifest_file(tmp_path_factory):
    """A manifest of 2 × 24 faces that the checkpoint has not seen, with the benchmark's columns."""
    directory = write_faces(tmp_path_factory.mktemp("scorecard") / "faces", 24, size=32, seed=7)
    rows = pd.DataFrame({"path": sorted(directory.glob("*/*.*"))})
    rows["label"] = [path.parent.name for path in rows.path]
    rows = rows[rows.label.isin(["real", "fake"])].reset_index(drop=True)
    rows["unseen"] = np.where(rows.index % 3 == 0, "yes", "no")
    rows["source"] = rows.label + "_" + rows.unseen
    rows["gender"] = np.where(rows.label == "real", np.where(rows.index % 2, "female", "male"), None)
    rows.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


@pytest.fixture
def small_protocol(manifest_file, monkeypatch, no_figures):
    settings = {"attack_samples": 4, "sweep": [8], "corruption_samples": 0, "explain_samples": 0}
    monkeypatch.setitem(protocol.PROTOCOLS, str(manifest_file), protocol.Protocol("small-v1", 5, settings))


@requires_latex
def test_the_benchmark_page_compiles_a_table_and_three_figures(manifest_file, real_charts):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/benchmark.md").read_text("utf-8"), re.S)[1]
    assert len([line for line in code.splitlines() if line]) <= 10
    code = code.replace('"benchmark:faces-v1"', repr(str(manifest_file))).replace("224", "32")
    settings = "corruption_samples=2, attack_samples=4, sweep=[8], explain_samples=0"
    code = code.replace('"card")', f'"card", {settings})')
    torch.manual_seed(0)
    exec(code.replace('"bundled:detector"', 'red.models.build("spectral", image_size=32)'), {})
    text = "".join(page.extract_text() for page in PdfReader("card/scorecard_preview.pdf").pages)
    for expected in (
        "Mean: AUC",
        "Generated, unseen: AUC",
        "gender: FPR gap",
        "Worst-case accuracy",
        "Severity",
    ):
        assert expected in text
    for name in ("roc", "eps", "severity", "subgroups"):
        assert not PdfReader(f"card/scorecard_{name}.pdf").pages[0].images
    lines = read_csv("card/scorecard.csv").set_index(["measure", "model"]).value
    corrupted = read_csv("card/scorecard_scores.csv").query("model == 'mine' and severity > 0")
    aucs = [
        roc_auc_score(rows.label, rows.score_fake) for _, rows in corrupted.groupby(["attack", "severity"])
    ]
    assert len(aucs) == 50
    assert lines["Mean: AUC", "mine"] == pytest.approx(np.mean(aucs), abs=0.01)
    best_count = Path("card/scorecard.tex").read_text("utf-8").count(rf"\textbf{{{lines['AUC'].max():.3f}}}")
    assert best_count >= 1


@requires_latex
def test_latex_typesets_any_name_as_text(tmp_path):
    name = r"[1] \input{/x} & 50% $a_b^c$ #~ <|> `x -- é ð 中 😀"
    (tmp_path / "names.tex").write_text(format_preview([name], [], []), "utf-8")
    text = compile_latex(tmp_path / "names.tex")
    assert all(part in text for part in ("input", "50%", "u4e2d", "--"))
    assert escape_latex("a\nb") == r"a\textbackslash{}nb"


def test_only_an_unchanged_complete_run_follows_the_protocol(
    small_protocol, checkpoint, manifest_file, monkeypatch
):
    run_cli("scorecard", checkpoint.parent, "--data", manifest_file, "--outdir", "card")
    lines = read_csv("card/scorecard.csv")
    assert lines.text[lines.section == "Protocol"].tolist() == ["followed"]
    assert lines.n[lines.measure == "Accuracy %"].item() == 24 + 8 + 5  # with a gender, unseen, and sampled

    table = scorecard(checkpoint, manifest_file, "changed", eval_pgd_steps=1)
    assert table.iloc[0].tolist() == ["Protocol", "small-v1", "", "NOT followed"]
    assert "eval_pgd_steps is 1, not 10" in Path("changed/scorecard.md").read_text("utf-8")
    assert "NOT followed" in Path("changed/scorecard.tex").read_text("utf-8")

    counts = pd.DataFrame([{"benchmark": "benchmark:small-v1", "source": "a", "expected": 50, "missing": 2}])
    monkeypatch.setattr("red.scorecard.count_missing", lambda data: counts)
    monkeypatch.setattr(scoring, "_measure_detector", None)  # the first run's measurements are cached
    assert scorecard(checkpoint, manifest_file, "incomplete").iloc[0, 3] == "NOT followed"
    assert "2 of 50 images are missing" in Path("incomplete/scorecard.md").read_text("utf-8")


def test_own_scores_give_the_checkpoints_clean_metrics(small_protocol, checkpoint, manifest_file):
    expected = scorecard({"a": checkpoint}, manifest_file, "card").set_index("Measure").a
    run_cli("scorecard", "card/scorecard_scores.csv", checkpoint, "--data", manifest_file, "--outdir", "both")
    lines = read_csv("both/scorecard.csv")
    assert lines.text[lines.section == "Protocol"].tolist() == ["clean scores only", "followed"]
    assert read_csv("both/scorecard_tests.csv")[["only_a", "only_b", "auc_difference"]].eq(0).all(axis=None)
    actual = scorecard({"a": "card/scorecard_scores.csv"}, manifest_file, "file").set_index("Measure").a[1:]
    assert {"AUC", "Fakes missed %", "gender: FPR gap, points"} < set(actual.index)
    assert actual.equals(expected[actual.index])

    read_csv("card/scorecard_scores.csv")[3:].drop(columns="sha256").to_csv("partial.csv")
    assert scorecard("partial.csv", manifest_file, "partial").iloc[0, 3] == "NOT followed"
    assert "3 of 37 images have no score" in Path("partial/scorecard.md").read_text("utf-8")


def test_the_output_of_predict_is_a_model(checkpoint, manifest_file, no_figures):
    run_cli(
        "predict",
        *read_csv(manifest_file).path[::6],
        "--checkpoint",
        checkpoint,
        "--aligned",
        "--out",
        "p.csv",
    )
    scorecard("p.csv", manifest_file, "card")
    verdicts = read_csv("p.csv")
    auc = read_csv("card/scorecard.csv").set_index("measure").loc["AUC"]
    assert auc.n == 8
    assert auc.value == pytest.approx(roc_auc_score(verdicts.path.str.contains("/fake/"), verdicts.p_fake))


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("path,p_fake\nreal/1.jpg,0.1\nfake/1.jpg,0.9\nother.jpg,0.5\nfake/é.jpg,\n", "utf-8-sig"),
        ("Run 3\nFile Name;Score\r\nC:\\d\\real\\1.jpg;0,1\r\nC:\\d\\fake\\1.jpg; 90 %\r\n;\r\n", "utf-16"),
        (f"SHA256\tlogit\n{'A' * 64}\t-2.2\n{'b' * 64}\t2.2\n", "cp1252"),
        (
            "image,pred,prob\n./real/1.jpg,0,0.1\nreal/1.jpg,0,0.1\nset/fake/1.jpg,1,0.9\nold/fake/1.jpg,0,0\n",
            "utf-8",
        ),
        (
            "path,verdict,p_fake,left,right\nreal/1.jpg,fake,1,0,9\nreal/1.jpg,real,.1,20,90\nfake/1.jpg,fake,.9,,\n",
            "utf-8",
        ),
    ],
)
def test_score_files_are_read_as_saved(content, encoding):
    assert match_file(content, encoding) == {"a": 0.1, "b": 0.9}


def test_a_score_matches_no_image_in_another_directory():
    assert match_file("path,score\nreal/é.jpg,0.1\nfake/1.jpg,0.9\n") == {"b": 0.9}
    assert match_file("path,score\n/elsewhere/e\u0301.jpg,0.7\n") == {"c": 0.7}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,score\n1.jpg,0.5\n", "matches 2 different images"),
        ("path,score\nreal/1.jpg,0.1\nreal/1.jpg,0.8\n", "different scores"),
        ("path,score\nreal/1.jpg,93\n", "Name it logit"),
        ("path,score\nreal/1.jpg,high\n", "expected a number"),
        ("path,score,prob\nreal/1.jpg,0.1,0.9\n", "Name it p_fake"),
        ("path,score\nother.jpg,0.1\n", "No row of scores matches"),
        ("path,score\n", "no row with a score"),
    ],
)
def test_ambiguous_score_files_are_refused(content, message):
    with pytest.raises(RedError, match=message):
        match_file(content)


def test_a_model_without_gradients_is_marked_and_not_ranked(manifest_file, no_figures):
    torch.manual_seed(0)
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
    black_box = models.wrap(linear, 32, mean=0.5, std=1, fake=1)
    black_box.spec["gradients"] = False
    settings = CLEAN_ONLY | {"attack": True, "attack_samples": 2, "sweep": [64], "eps": 64}
    table = scorecard({"a": black_box}, manifest_file, "card", **settings).set_index("Measure")
    assert table.a["64/255: accuracy %"].endswith("gradient-free")
    assert "gradient-free" in Path("card/scorecard.tex").read_text("utf-8")
    assert read_csv("card/scorecard.csv").set_index("measure").better.isna()["64/255: accuracy %"]


@pytest.mark.parametrize("size", [(1, 1), (33, 17)])
def test_corruptions_are_deterministic_at_any_size(size):
    image = Image.open(PORTRAIT).resize(size)
    for corrupt in GRADED_CORRUPTIONS.values():
        assert corrupt(image, 5).mode == "RGB"
        assert corrupt(image, 5).tobytes() == corrupt(image, 5).tobytes()


def test_faces_are_detected_once_after_the_whole_picture_is_corrupted(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    Image.open(PORTRAIT).reduce(3).save(tmp_path / "real/a.png")
    cfg = resolve(data=tmp_path, align=True)
    model = models.build("spectral", image_size=32)
    rows = crop_as_trained(model, select_held_out([model], cfg, build_manifest(cfg)), cfg)
    detected_sizes = []
    detect = corrupted_inference.detect_largest_face
    monkeypatch.setattr(
        corrupted_inference,
        "detect_largest_face",
        lambda image: detected_sizes.append(image.size) or detect(image),
    )
    corruptions = {"jpeg": GRADED_CORRUPTIONS["jpeg"], "erase": lambda image, _: Image.new("L", image.size)}
    scorers = [Scorer(model, rows, cfg), Scorer(model, rows, cfg)]
    first, second = corrupted_inference.score_severities(scorers, corruptions, None)
    assert detected_sizes == [(171, 200)] * 10
    assert first.no_face.tolist() == [0] * 5 + [1] * 5
    assert first.p_fake.notna().all() and first.equals(second)
    (cached,) = corrupted_inference.score_severities(scorers[:1], corruptions, None)
    assert len(detected_sizes) == 15  # only the custom corruption runs again
    assert cached.equals(first)


@requires_latex
def test_red_paper_renders_an_evaluation_with_a_custom_corruption(checkpoint, manifest_file):
    corruptions = {"tilt_5%": lambda image, severity: image.rotate(5 * severity)}
    evaluate(checkpoint, manifest_file, "eval", corruptions=corruptions, attack=False)
    severities = read_csv("eval/severity.csv").query("corruption == 'tilt_5%'")
    assert severities.severity.dropna().tolist() == [0, *SEVERITIES]
    assert severities.auc.iloc[0] == pytest.approx(read_csv("eval/metrics.csv").auc[0])
    run_cli("paper", "eval")
    text = compile_latex(Path("eval/preview.tex"))
    assert all(part in text for part in ("jpeg75", "5%", "Gap [95%]"))
    assert all(Path(f"eval/figures/{name}.pdf").exists() for name in ("roc", "severity", "subgroups"))
    Path("empty").mkdir()
    assert "holds no run" in run_cli_expecting_error("paper", "empty")


@pytest.mark.parametrize(
    ("corruptions", "message"),
    [
        ({"jpeg": lambda image, severity: image}, "reserved"),
        ({"mine": lambda image: image}, "function of .image, severity"),
        ({"mine": lambda image, severity: np.asarray(image)}, "returned ndarray"),
    ],
)
def test_invalid_custom_corruptions_are_refused(checkpoint, manifest_file, corruptions, message):
    with pytest.raises(RedError, match=message):
        evaluate(checkpoint, manifest_file, corruptions=corruptions, attack=False)


def test_the_gap_interval_includes_zero_where_subgroups_are_equal():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"skin_tone": np.arange(200) % 5, "image": "no attribute"})
    clean = pd.DataFrame({"row": rows.index, "label": 0, "group": None})
    gaps = pd.concat(summarize_gaps(clean.assign(pred=rng.random(200) < 0.2), rows) for _ in range(20))
    assert gaps.gap.min() > 0 and (gaps.gap_low == 0).mean() >= 0.9
    biased = summarize_gaps(
        clean.assign(pred=rng.random(200) < np.where(rows.skin_tone == 3, 0.8, 0.1)), rows
    )
    assert biased.highest.tolist() == ["3"] and 0.2 < biased.gap_low[0] < 0.7 < biased.gap_high[0]


def test_the_leaderboard_follows_from_the_committed_scores():
    page = (ROOT / "docs/benchmark.md").read_text("utf-8")
    lines = read_csv(ROOT / "paper/scorecard/scorecard.csv")
    assert set(lines.text[lines.section == "Protocol"]) == {"followed"}
    clean = read_csv(ROOT / "paper/scorecard/scorecard_scores.csv").query("attack == 'none'")
    assert {"detector", "robust"} <= set(clean.model)
    for model, rows in clean.groupby("model"):
        assert f"{model}` | {roc_auc_score(rows.label, rows.score_fake):.3f} |" in page
