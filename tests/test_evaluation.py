import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import run_cli
from PIL import Image, ImageOps
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score, roc_auc_score
from torch import nn

from red import models
from red.data import load
from red.data.synthetic import write_faces
from red.evaluation import adversarial, evaluate
from red.evaluation.confidence_intervals import compute_macro_auc_interval
from red.evaluation.metrics import TOO_FEW_IMAGES, summarize_predictions
from red.files import read_csv
from red.models import checkpoints
from red.models.backbones import Stream
from red.scorecard import scorecard
from red.training import train


def read_pixels(path):
    return np.asarray(Image.open(path), int)


@pytest.mark.usefixtures("real_charts")
def test_metrics_match_scikit_learn_on_the_predictions(checkpoint, tiny, tmp_path):
    cfg = tiny(save_images=True, restarts=2, eval_pgd_steps=3)
    metrics = evaluate([checkpoint], cfg, tmp_path).set_index(["attack", "eps"])
    predictions = read_csv(tmp_path / "predictions.csv")
    manifest = load(tiny())
    header = "model,attack,eps,n,accuracy,precision,recall,f1,auc,ari,"
    assert (tmp_path / "metrics.csv").read_text().startswith(header)
    assert set(predictions.path) == set(manifest.path[manifest.split == "test"])
    for condition, rows in predictions.groupby(["attack", "eps"]):
        actual = metrics.loc[condition].fillna(0)
        assert actual.accuracy == pytest.approx(accuracy_score(rows.label, rows.pred))
        for name, reference in {"precision": precision_score, "recall": recall_score, "f1": f1_score}.items():
            assert actual[name] == pytest.approx(reference(rows.label, rows.pred, zero_division=0))
        if rows.p_fake.notna().all():
            assert actual.auc == pytest.approx(roc_auc_score(rows.label, rows.score_fake))
    worst = metrics.loc["worst"]
    clean_accuracy = metrics.accuracy["none", 0]
    assert list(worst.index) == [0.5, 1, 2, 4, 8]
    assert worst.accuracy.is_monotonic_decreasing
    assert np.allclose(worst.ari, worst.accuracy / clean_accuracy)
    assert worst.accuracy[8] < clean_accuracy
    assert worst.auc.isna().all()
    assert list(metrics.loc["pgd"].auc.dropna().index) == [8]
    saved_paths = sorted((tmp_path / "adversarial").iterdir())
    original_paths = predictions.path[predictions.attack == "pgd_png"]
    distances = [
        np.abs(read_pixels(saved_path) - read_pixels(original_path)).max()
        for saved_path, original_path in zip(saved_paths, original_paths, strict=True)
    ]
    assert max(distances) == 8


def test_the_auc_interval_matches_an_explicit_cluster_bootstrap():
    groups = np.arange(24) // 4
    labels = (groups < 2).astype(int)  # so some resamples miss a class
    scores = (labels + np.random.default_rng(1).normal(size=24)).round()
    aucs = []
    for resample in np.random.default_rng(0).integers(6, size=(400, 6)):
        indices = np.concatenate([np.flatnonzero(groups == group) for group in resample])
        differences = scores[indices][labels[indices] == 1, None] - scores[indices][labels[indices] == 0]
        if differences.size:
            aucs.append((np.sign(differences).mean() + 1) / 2)
    assert len(aucs) < 400
    expected = [roc_auc_score(labels, scores), *np.percentile(aucs, [2.5, 97.5])]
    assert compute_macro_auc_interval(labels, {1: scores}, groups) == pytest.approx(expected)


def test_a_constant_model_is_flagged(checkpoint, tiny, tmp_path):
    model = models.load(checkpoint)
    model.head.weight.data.zero_()
    checkpoints.save_checkpoint(tmp_path / "constant.pt", model)
    cfg = tiny(sweep=2, eval_pgd_steps=2)
    worst = evaluate([tmp_path / "constant.pt"], cfg, tmp_path).query("attack == 'worst'")
    assert worst.ari.isna().all()
    for warning in ("constant model", "no better than a constant answer", "zero gradients"):
        assert worst.note.str.contains(warning).all()


def test_thorough_evaluation_overcomes_gradient_masking(checkpoint, tiny, tmp_path, monkeypatch):
    embed = Stream.embed
    monkeypatch.setattr(Stream, "embed", lambda self, x: embed(self, (255 * x).round() / 255))
    monkeypatch.setattr(adversarial, "SQUARE_QUERIES", 20)
    monkeypatch.setattr("red.attacks.fallback.SQUARE_QUERIES", 60)
    monkeypatch.setattr(adversarial, "APGD_STEPS", 3)
    metrics = evaluate([checkpoint], tiny(thorough=True, sweep=32, eps=32), tmp_path).set_index("attack")
    assert metrics.accuracy["worst"] <= metrics.accuracy["pgd"] < metrics.accuracy["none"]
    assert "zero gradients" in metrics.note["worst"]
    assert "Square used there" in metrics.note["worst"]
    assert metrics.attacks["worst"] == "fgsm+pgd10+apgd3+square20"


def test_training_images_are_excluded_from_other_data(checkpoint, faces, tiny, tmp_path, capfd):
    other_data = shutil.copytree(faces, tmp_path / "other")
    shutil.copytree(write_faces(tmp_path / "new", 5, 32, seed=1) / "real", other_data / "real/more")
    assert set(evaluate([checkpoint], tiny(data=other_data, attack=False), tmp_path / "a").n) == {18 + 5}
    assert "102 seen in training or validation" in capfd.readouterr().err
    resplit_checkpoint = train(tiny(split_seed=2, epochs=1), tmp_path / "resplit")
    assert 0 < evaluate([checkpoint, resplit_checkpoint], tiny(attack=False), tmp_path / "b").n[0] < 18


def test_a_three_class_model_is_scored_on_three_two_and_one_class(faces, tiny, tmp_path):
    data = shutil.copytree(faces, tmp_path / "three")
    (data / "deepfake").mkdir()
    for path in (data / "real").iterdir():
        ImageOps.invert(Image.open(path)).save(data / "deepfake" / path.name)
    checkpoint = train(tiny(data=data), tmp_path / "run")
    assert models.load(checkpoint).classes == ["real", "deepfake", "fake"]

    clean = evaluate([checkpoint], tiny(data=data, sweep=8, eval_pgd_steps=1), tmp_path / "a").iloc[0]
    rows = read_csv(tmp_path / "a/predictions.csv").query("attack == 'none'")
    probabilities = torch.tensor(rows.filter(regex=r"score_\d").to_numpy()).sigmoid()
    assert clean.auc == pytest.approx(roc_auc_score(rows.label, probabilities, multi_class="ovr"))
    assert np.allclose(rows.p_fake, 1 - probabilities[:, 0], atol=1e-5)

    shutil.rmtree(data / "fake")
    for binary in (False, True):
        output_directory = tmp_path / str(binary)
        clean = evaluate([checkpoint], tiny(data=data, attack=False, binary=binary), output_directory).iloc[0]
        rows = read_csv(output_directory / "predictions.csv").query("attack == 'none'")
        assert clean.accuracy == pytest.approx(((rows.p_fake > 0.5) == rows.label).mean())
        assert clean.recall > 0.8

    fakes = write_faces(tmp_path / "new", 6, 32, seed=2) / "fake"
    clean = evaluate([checkpoint], tiny(data=fakes, sweep=8, eval_pgd_steps=1), tmp_path / "b").iloc[0]
    assert clean.n == 6
    assert clean[["auc", "error_real", "precision"]].isna().all()
    assert clean.error_fake >= 0


def test_compare_writes_transfer_mcnemar_and_subgroup_tables(checkpoint, faces, tiny, tmp_path):
    spectral = train(tiny(model="spectral", small=False, image_size=48, epochs=1), tmp_path / "spectral")
    manifest_path = write_faces(tmp_path / "new", 4, 32, seed=3) / "list.csv"
    lines = [f"fake/{index:04}.png,fake,{generator}" for index, generator in enumerate("abab")]
    manifest_path.write_text("\n".join(["path,label,generator", *lines]))
    flags = ["--data", faces, "--also", manifest_path, "--eval-pgd-steps", 2, "--outdir", tmp_path / "out"]
    run_cli("compare", checkpoint, spectral, *flags)
    tables = {path.stem: read_csv(path) for path in (tmp_path / "out").glob("*.csv")}
    assert len(tables["transfer"]) == 4
    assert tables["mcnemar"].n.item() == 18
    assert tables["cross_dataset"].groupby("data").n.first().tolist() == [18, 4]
    assert set(tables["cross_groups"].query("column == 'generator'").value) == {"a", "b"}


def test_an_adversarial_image_with_a_long_multibyte_name_is_saved(checkpoint, tiny, tmp_path):
    path = write_faces(tmp_path / "new", 1, 32, seed=4) / "real/0000.png"
    path.rename(path.with_stem("脸" * 80))
    cfg = tiny(data=tmp_path / "new", save_images=True, sweep=8, eval_pgd_steps=1)
    evaluate([checkpoint], cfg, tmp_path / "out")
    assert len(list((tmp_path / "out/adversarial").iterdir())) == 2


@pytest.fixture(scope="module")
def few_faces(tmp_path_factory):
    return write_faces(tmp_path_factory.mktemp("few_faces"), 3, 32, seed=7)


def wrap_layers(*layers):
    torch.manual_seed(0)
    return models.wrap(nn.Sequential(*layers, nn.Flatten(), nn.Linear(3072, 2)), 32, 0.5, 0.5, fake=1)


def compute_predictions(model, source, output_directory, **settings):
    evaluate(model, source, output_directory, sweep=[], **settings)
    return read_csv(output_directory / "predictions.csv")


def test_eval_batch_size_changes_no_prediction(few_faces, tmp_path):
    settings = {"alpha": 0.1, "eval_pgd_steps": 1, "smoothing": 0.25, "smoothing_samples": 20}
    first, second = (
        compute_predictions(wrap_layers(), few_faces, tmp_path / str(size), eval_batch_size=size, **settings)
        for size in (1, 4)
    )
    pd.testing.assert_frame_equal(first, second, atol=1e-4)
    assert "remedies" not in first


def test_an_explicit_alpha_takes_effect(few_faces, tmp_path):
    scores = [
        compute_predictions(wrap_layers(), few_faces, tmp_path / str(alpha), alpha=alpha)
        .query("attack == 'pgd'")
        .eval("score_fake * (1 - 2 * label)")
        for alpha in (0.1, 1)
    ]
    assert (scores[0] < scores[1]).all()


def test_a_batch_dependent_model_is_scored_one_image_at_a_time(few_faces, tmp_path):
    model = wrap_layers(nn.BatchNorm2d(3, track_running_stats=False))
    first, second = (
        compute_predictions(model, few_faces, tmp_path / str(size), eval_batch_size=size, attack=False)
        for size in (1, 6)
    )
    pd.testing.assert_frame_equal(first, second)
    assert "batch-dependent" in read_csv(tmp_path / "6/metrics.csv").note[0]


@pytest.mark.parametrize(
    "correct_count, expected", [(6, "no better than a constant answer"), (9, TOO_FEW_IMAGES), (12, "")]
)
def test_a_small_sample_is_not_called_constant(correct_count, expected):
    labels = np.arange(12) % 2
    clean = pd.DataFrame({"model": "a", "group": None, "row": range(12), "label": labels, "pred": labels})
    clean = clean.assign(score_fake=np.nan, attack="none", attacks="none", eps=0)
    attacked = clean.assign(attack="pgd", eps=8, pred=np.where(clean.row < correct_count, labels, 1 - labels))
    assert summarize_predictions(pd.concat([clean, attacked])).note[1] == expected


def test_the_scorecard_counts_each_class_and_scores_no_blank_layer(few_faces):
    torch.manual_seed(0)
    model = models.build("resnet50", small=True, pretrained=False, image_size=32)
    model.head.weight.data.zero_()
    table = scorecard(model, few_faces, "card", attack=False, corruption_samples=0, layer="layer3").set_index(
        "Measure"
    )
    assert table.n[["Accuracy %", "Photographs called fake %", "Fakes missed %"]].tolist() == [6, 3, 3]
    assert "Heatmaps" not in set(table.Section)
    assert read_csv("card/scorecard.csv").text.str.contains("every map of gradcam at layer3 is blank").any()
