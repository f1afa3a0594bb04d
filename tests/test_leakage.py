"""Overlap between training and held-out images: groups, near duplicates and recorded splits."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import run_cli_expecting_error
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from red import models
from red.config import resolve
from red.data import load
from red.data.audit import audit_source
from red.data.corruptions import compress_jpeg
from red.data.near_duplicates import (
    compute_perceptual_hash,
    find_connected_components,
    find_near_duplicate_pairs,
    is_near_duplicate,
)
from red.data.synthetic import draw_face, write_faces
from red.evaluation import evaluate
from red.evaluation.holdout import crop_as_trained, load_held_out, select_held_out
from red.evaluation.metrics import compute_condition_metrics
from red.files import read_csv
from red.models.lineage import build_lineage
from red.runs.discovery import find_latest_experiment
from red.training import train, train_all


def write_videos(directory, column, count=16, frames=3, seed=0, first_frame=0, prefix="v"):
    """Write a manifest of dissimilar frames, which only `column` groups; return its path."""
    rng = np.random.default_rng(seed)
    rows = []
    for video in range(count):
        name = ("real", "fake")[video % 2]
        (directory / name / f"clip{video}").mkdir(parents=True, exist_ok=True)
        for frame in range(first_frame, first_frame + frames):
            path = f"{name}/clip{video}/{frame:03}.png"
            draw_face(rng, video % 2, 64).save(directory / path)
            rows.append({"path": path, "label": name, column: f"{prefix}{video}"})
    pd.DataFrame(rows).to_csv(directory / "list.csv", index=False)
    return directory / "list.csv"


def make_model_with_lineage(source):
    """Return a model with the lineage of a training on `source`, and that training's manifest."""
    cfg = resolve(data=source)
    model = models.build("spectral")
    table = load(cfg)
    model.metadata["data"] = build_lineage(table, cfg, [])
    return model, table


def get_clip_names(paths):
    return paths.str.extract(r"(clip\d+)")[0]


@pytest.mark.parametrize("column", ["video", "video_id", "Subject ID", "clip-name", None])
def test_frames_of_a_video_stay_together(tmp_path, column, capfd):
    manifest = write_videos(tmp_path, column or "x")
    table = load(resolve(data=manifest if column else tmp_path))
    assert table.groupby(get_clip_names(table.path)).split.nunique().max() == 1
    assert ("Grouping" if column else "Each subdirectory") in capfd.readouterr().err
    ungrouped = load(resolve(data=tmp_path, group_by="none"))
    assert ungrouped.groupby(get_clip_names(ungrouped.path)).split.nunique().max() > 1


@pytest.mark.parametrize("seed", range(3))
def test_no_scored_image_overlaps_the_training_data(tmp_path, seed):
    rng = np.random.default_rng(seed)
    manifest = write_videos(tmp_path / "a", "video", seed=seed)
    model, table = make_model_with_lineage(manifest)
    rows = pd.read_csv(manifest).sample(frac=rng.uniform(0.1, 0.98), random_state=seed)
    # One new frame for each video, and four new videos.
    new_frames = pd.read_csv(write_videos(tmp_path / "a", "video", 20, 1, seed + 99, first_frame=7))
    copies = pd.read_csv(manifest)[:0]
    for i, row in enumerate(table.sample(12, random_state=seed).itertuples()):
        image = Image.open(row.path)
        path = f"{row.group.replace('v', 'clip')}-copy{i}.{rng.choice(['bmp', 'jpg'])}"
        image.reduce(int(rng.integers(1, 3))).save(tmp_path / "a" / path, quality=92)
        copies.loc[i] = path, row.name, None
    pd.concat([rows, new_frames, copies]).to_csv(manifest, index=False)
    scored = load_held_out([model], resolve(data=manifest))
    trained = table[table.split != "test"]
    assert not set(get_clip_names(scored.path)) & set(get_clip_names(trained.path))
    assert set(get_clip_names(scored.path)) == {
        *get_clip_names(table.path[table.split == "test"]),
        *(f"clip{i}" for i in range(16, 20)),
    }


def test_checkpoint_stores_named_groups(tmp_path, tiny, capfd):
    checkpoint_file = train(
        tiny(data=write_videos(tmp_path / "a", "video", prefix="interview-"), epochs=1), tmp_path / "run"
    )
    other = write_videos(tmp_path / "b", "video_id", seed=1, prefix="interview-")
    evaluate([checkpoint_file], tiny(data=other, attack=False), tmp_path / "eval")
    assert read_csv(tmp_path / "eval/predictions.csv").group.nunique() == 2
    assert "42 in a group that was seen" in capfd.readouterr().err


@pytest.mark.parametrize("prefix", ["", "v", "video_0"])
def test_unrelated_data_sets_with_numbered_videos_lose_no_image(tmp_path, prefix):
    model, _ = make_model_with_lineage(write_videos(tmp_path / "a", "video", 8, 2, prefix=prefix))
    other = write_videos(tmp_path / "b", "video", 8, 2, seed=1, prefix=prefix)
    assert len(load_held_out([model], resolve(data=other))) == 16


def test_two_split_sources_have_their_own_video_numbers(tmp_path):
    manifests = []
    for seed, test_videos in enumerate((["v0", "v1"], ["v2", "v3"])):
        manifests.append(write_videos(tmp_path / str(seed), "video", 8, 1, seed))
        rows = pd.read_csv(manifests[-1])
        rows["split"] = np.where(rows.video.isin(test_videos), "test", "train")
        rows.to_csv(manifests[-1], index=False)
    model, _ = make_model_with_lineage(manifests)
    assert len(load_held_out([model], resolve(data=manifests))) == 4


def test_reencoded_training_images_are_excluded(faces, checkpoint, tiny, tmp_path, capfd):
    table = load(tiny())
    for row in table.itertuples():
        (tmp_path / row.name).mkdir(exist_ok=True)
        Image.open(row.path).resize((48, 48)).save(tmp_path / row.name / f"{row.sha}.jpg", quality=95)
    scored = load_held_out([models.load(checkpoint)], tiny(data=tmp_path))
    assert set(scored.path.str[-68:-4]) == set(table.sha[table.split == "test"])
    assert "102 near duplicates" in capfd.readouterr().err


def test_near_duplicates_stay_in_one_split(faces, tmp_path):
    for file in shutil.copytree(faces, tmp_path / "twice").glob("[rf]*/*.png"):
        Image.open(file).save(file.with_suffix(".bmp"))
    table = load(resolve(data=tmp_path / "twice"))
    assert table.groupby(table.path.str[:-4]).split.nunique().max() == 1
    assert table.split.value_counts().to_dict() == {"train": 168, "val": 36, "test": 36}


def test_another_source_is_scored_on_its_test_split(checkpoint, tiny, tmp_path):
    for seed, split in enumerate(("train", "test"), 5):
        write_faces(tmp_path / "other" / split, 6, 32, seed)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 2))
    imported = models.wrap(module, image_size=32, mean=[0.5] * 3, std=[0.5] * 3, fake=1)
    for model in (models.load(checkpoint), imported):
        for keep_split in (None, True):
            scored = load_held_out([model], tiny(data=tmp_path / "other", keep_split=keep_split))
            assert len(scored) == 12
            assert scored.path.str.contains("other/test/").all()
        assert len(load_held_out([model], tiny(data=tmp_path / "other", keep_split=False))) == 24
    assert "no test split" in run_cli_expecting_error(
        "eval", checkpoint, "--data", tmp_path / "other/train", "--keep-split"
    )


def test_an_existing_run_keeps_its_split(tiny, tmp_path, monkeypatch):
    for seed, split in enumerate(("train", "test"), 5):
        write_faces(tmp_path / "data" / split, 8, 32, seed)
    cfg = tiny(data=tmp_path / "data", epochs=1, outdir=tmp_path / "run")
    monkeypatch.setattr("red.data.audit.SPLIT_VERSION", None)  # as in a released run's record
    (checkpoint_file,) = train_all(cfg.model_copy(update={"keep_split": False})).values()
    modified_time = checkpoint_file.stat().st_mtime_ns
    assert train(cfg, checkpoint_file.parent) == checkpoint_file
    monkeypatch.setattr("red.data.split_manifest", None)  # so the split can only come from split.csv
    for _ in range(2):
        assert list(train_all(cfg).values()) == [checkpoint_file]
    assert checkpoint_file.stat().st_mtime_ns == modified_time
    recorded = read_csv(tmp_path / "run/split.csv")
    assert set(load_held_out([models.load(checkpoint_file)], cfg).sha) == set(
        recorded.sha[recorded.split == "test"]
    )


@pytest.fixture
def aligned_row_counts(monkeypatch):
    """Replace alignment with a function that records the length of each table and keeps its pixels."""
    row_counts = []

    def record_alignment(table):
        row_counts.append(len(table))
        return table.assign(is_aligned=True)

    for module in ("red.data", "red.training.pipeline", "red.evaluation.holdout"):
        monkeypatch.setattr(f"{module}.align_manifest", record_alignment)
    return row_counts


def test_fine_tuning_inherits_align(tiny, tmp_path, aligned_row_counts):
    parent = train(tiny(epochs=0, align=True), tmp_path / "parent")
    for align, expected in ((None, True), (False, False)):
        aligned_row_counts.clear()
        cfg = tiny(model=str(parent), epochs=0, align=align, outdir=tmp_path / str(align))
        (child,) = train_all(cfg).values()
        assert models.load(child).metadata["data"]["align"] is expected
        assert bool(aligned_row_counts) is expected
        assert find_latest_experiment({}).runs[0].checkpoint == child
        assert list(train_all(cfg).values()) == [child]


def test_each_model_is_cropped_as_it_was_trained(faces, aligned_row_counts):
    pair = [make_model_with_lineage(faces)[0], make_model_with_lineage(faces)[0]]
    pair[0].metadata["data"]["align"] = True
    rows = select_held_out(pair, resolve(data=faces))
    for align, expected in ((None, [True, False]), (True, [True, True]), (False, [False, False])):
        cfg = resolve(data=faces, align=align)
        assert ["is_aligned" in crop_as_trained(model, rows, cfg) for model in pair] == expected


def compute_hashes(images):
    return np.array([np.frombuffer(compute_perceptual_hash(image), np.uint8) for image in images])


@pytest.mark.parametrize("border", [0, 8])
def test_mirror_images_are_near_duplicates(border):
    originals = [draw_face(np.random.default_rng(seed), False, 64) for seed in range(20)]
    originals = [ImageOps.expand(image.rotate(30), border, "white") for image in originals]
    mirrored = [compress_jpeg(ImageOps.mirror(image), 90) for image in originals]
    assert not is_near_duplicate(compute_hashes(originals), compute_hashes(mirrored)).any()
    assert find_near_duplicate_pairs(compute_hashes(originals + mirrored)).tolist() == [
        [i, i + 20] for i in range(20)
    ]


def test_the_audit_counts_mirror_images(tmp_path):
    for file in write_faces(tmp_path / "train", 4, 32).glob("[rf]*/*.png"):
        (tmp_path / "test" / file.parent.name).mkdir(parents=True, exist_ok=True)
        ImageOps.mirror(Image.open(file)).save(tmp_path / "test" / file.parent.name / file.name)
    assert audit_source(resolve(data=tmp_path))["near_duplicates"]["across_splits"] == 8


def test_a_static_clip_gives_a_linear_number_of_pairs():
    rng = np.random.default_rng(0)
    hashes = np.tile(rng.integers(256, size=80, dtype=np.uint8), (3000, 1))
    for _ in range(3):
        hashes[np.arange(3000), rng.integers(32, size=3000)] ^= 1 << rng.integers(
            8, size=3000, dtype=np.uint8
        )
    pairs = find_near_duplicate_pairs(hashes)
    assert len(pairs) < 70 * 3000
    assert len(set(find_connected_components(3000, pairs))) == 1


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    copies=st.lists(st.tuples(st.integers(0, 23), st.sampled_from(["jpeg", "mirror", "frame"])), max_size=8),
    is_added_before_training=st.booleans(),
)
def test_no_scored_image_shares_an_origin_with_a_trained_one(
    tmp_path_factory, copies, is_added_before_training
):
    directory = tmp_path_factory.mktemp("origins")
    rng = np.random.default_rng(0)
    images = [draw_face(rng, origin % 2, 48) for origin in range(24)]
    rows = [{"origin": origin, "video": origin} for origin in range(24)]
    for origin, kind in copies:
        variants = {
            "jpeg": compress_jpeg(images[origin], 90),
            "mirror": ImageOps.mirror(images[origin]),
            "frame": draw_face(rng, origin % 2, 48),
        }
        images.append(variants[kind])
        rows.append({"origin": origin, "video": origin if kind == "frame" else None})
    for index, (image, row) in enumerate(zip(images, rows)):
        row |= {"path": f"{index}.png", "label": ("real", "fake")[row["origin"] % 2]}
        image.save(directory / row["path"])
    manifest = pd.DataFrame(rows, dtype=object)
    manifest[: None if is_added_before_training else 24].to_csv(directory / "trained.csv", index=False)
    manifest.to_csv(directory / "scored.csv", index=False)
    model, table = make_model_with_lineage(directory / "trained.csv")
    scored = load_held_out([model], resolve(data=directory / "scored.csv"))
    assert not set(scored.origin) & set(table.origin[table.split.isin(["train", "val"])])
    assert set(table.sha[table.split == "test"]) <= set(scored.sha)


def test_the_order_of_a_table_changes_nothing(tiny, tmp_path):
    table = load(tiny())
    a = train(tiny(), tmp_path / "a", table)
    b = train(tiny(), tmp_path / "b", table.sort_values("path"))
    assert read_csv(a.parent / "history.csv").equals(read_csv(b.parent / "history.csv"))
    assert torch.equal(models.load(a).head.weight, models.load(b).head.weight)


def test_intervals_count_videos_and_not_frames():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"label": np.arange(30) % 2, "group": range(30), "attacks": "none"})
    rows = rows.assign(score_fake=rows.label + rng.normal(size=30)).eval("pred = 1 * (score_fake > 0.5)")
    video_metrics = compute_condition_metrics(rows)
    frame_metrics = compute_condition_metrics(rows.loc[rows.index.repeat(20)])
    for bound in ("accuracy_low", "recall_high", "auc_low", "auc_high"):
        assert frame_metrics[bound] == pytest.approx(video_metrics[bound], abs=0.01)


def test_balancing_reports_the_dropped_count(faces, tmp_path, capfd):
    for file in sorted(shutil.copytree(faces, tmp_path / "uneven").glob("fake/*"))[4:]:
        file.unlink()
    load(resolve(data=tmp_path / "uneven"))
    assert "leaves out 56 of 64 images" in capfd.readouterr().err
