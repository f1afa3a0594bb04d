"""Each source, on a miniature of its true layout."""

import io
import json
import logging
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import datasets
import kagglehub
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from red.config import resolve
from red.data import load
from red.data.audit import audit_source, format_audit
from red.data.hubs import download_kaggle
from red.data.image_folder import read_image_folder
from red.data.images import open_image
from red.data.manifest import build_manifest
from red.data.synthetic import write_faces
from red.errors import RedError

rng = np.random.default_rng(0)


def make_noise_image(fake):
    """Noise that is bright for a fake, so that a label can be checked against the pixels."""
    return Image.fromarray(rng.integers(100, size=(8, 8, 3), dtype=np.uint8) + np.uint8(150 * bool(fake)))


def write_image(path, fake):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_noise_image(fake).save(path, None if path.suffix.lower() in (".png", ".jpg") else "PNG")


def read_checked_manifest(source, **overrides):
    table = build_manifest(resolve(data=source, **overrides))
    assert [np.mean(Image.open(path)) > 128 for path in table.path] == list(table.label > 0)
    return table


@pytest.mark.parametrize(
    "real, fake",
    [
        ("Real", "FAKE"),
        ("0_real", "1_fake"),
        ("training_real", "training_fake"),
        ("a/b/réel/real/x", "a/AI-generated"),
    ],
)
def test_class_directories_are_read(tmp_path, real, fake):
    for i in range(3):
        write_image(tmp_path / real / f"{i}.PNG", False)
        write_image(tmp_path / fake / f"顔 {i}.jpg", True)
    for junk_name in (".DS_Store", "._0.PNG", "Thumbs.db", "__MACOSX/0.png", ".ipynb_checkpoints/0.png"):
        (tmp_path / real / junk_name).parent.mkdir(exist_ok=True)
        (tmp_path / real / junk_name).write_text("text")
    (tmp_path / real / "loop").symlink_to(tmp_path)
    assert read_checked_manifest(tmp_path).name.value_counts().to_dict() == {"real": 3, "fake": 3}


def test_numeric_labels_require_a_mapping(tmp_path):
    write_image(tmp_path / "0/a.png", True)
    write_image(tmp_path / "1/b.png", False)
    with pytest.raises(RedError, match="--labels"):
        read_checked_manifest(tmp_path)
    assert len(read_checked_manifest(tmp_path, labels="0=fake,1=real")) == 2


def test_kaggle_140k(tmp_path, monkeypatch):
    for split in ("train", "valid", "test"):
        rows = [
            ("x", f"{i:05}", int(name == "real"), name, f"{split}/{name}/{i:05}.jpg")
            for name in ("real", "fake")
            for i in range(3)
        ]
        pd.DataFrame(rows, columns=["original_path", "id", "label", "label_str", "path"]).to_csv(
            tmp_path / f"{split}.csv"
        )
        for *_, name, path in rows:
            write_image(tmp_path / "real_vs_fake/real-vs-fake" / path, name == "fake")
    monkeypatch.setattr(kagglehub, "dataset_download", {"owner/slug/versions/2": str(tmp_path)}.get)
    assert set(read_checked_manifest("kaggle:owner/slug/versions/2").id) == {"00000", "00001", "00002"}
    assert len(read_checked_manifest(tmp_path / "real_vs_fake")) == 18
    table = load(resolve(data=tmp_path, keep_split=True))
    assert all(f"/{row.split}" in row.path.split("real-vs-fake")[1] for row in table.itertuples())


def test_failed_download_gives_a_hint(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(kagglehub, "dataset_download", raise_connection_error)
    monkeypatch.setattr(datasets, "load_dataset", raise_connection_error)
    for source, hint in (("kaggle:a/b", "local copy"), ("hf:a/b", "local Parquet")):
        with pytest.raises(RedError, match=hint):
            read_checked_manifest(source)


def test_ciplab_duplicates_are_used_once(tmp_path):
    for name in ("real", "fake"):
        for i in range(10):
            write_image(tmp_path / f"real_and_fake_face/training_{name}/{i}.jpg", name == "fake")
    shutil.copytree(
        tmp_path / "real_and_fake_face", tmp_path / "real_and_fake_face_detection/real_and_fake_face"
    )
    table = load(resolve(data=tmp_path))
    used = table[table.split != "unused"]
    assert len(table) == 40
    assert used.sha.nunique() == len(used) == 20


def write_parquet(path, labels, is_fake, feature):
    def encode_image(label):
        buffer = io.BytesIO()
        make_noise_image(is_fake(label)).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    features = datasets.Features(image=datasets.Image(), label=feature, generator=datasets.Value("string"))
    columns = {"image": list(map(encode_image, labels)), "label": labels, "generator": ["g"] * len(labels)}
    path.parent.mkdir(exist_ok=True)
    datasets.Dataset.from_dict(columns, features).to_parquet(path)


def test_parquet_with_three_classes(tmp_path):
    names = datasets.ClassLabel(names=["Artificial", "Deepfake", "Real"])
    write_parquet(
        tmp_path / "data/train-00000-of-00001.parquet", [0, 0, 1, 1, 2, 2], lambda label: label < 2, names
    )
    assert read_checked_manifest(tmp_path).groupby("name").label.first().to_dict() == {
        "real": 0,
        "artificial": 1,
        "deepfake": 2,
    }
    assert read_checked_manifest(tmp_path, binary=True).name.value_counts().to_dict() == {
        "fake": 4,
        "real": 2,
    }


def test_hugging_face_with_bare_labels(tmp_path, monkeypatch):
    for split in ("train", "validation", "test"):
        write_parquet(tmp_path / f"data/{split}-00000.parquet", [0, 1], bool, datasets.Value("int64"))
    with pytest.raises(RedError, match="--labels"):
        read_checked_manifest(tmp_path)
    local = datasets.load_dataset(str(tmp_path), cache_dir=str(tmp_path / ".cache"))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: local)
    table = read_checked_manifest("hf:TheKernel01/140k-Real-and-Fake-Faces")
    assert set(table.split) == {"train", "val", "test"}
    assert set(table.generator) == {"g"}


def test_faceforensics(tmp_path):
    pairs = [[f"{i:03}", f"{i + 10:03}"] for i in range(7)]
    for split, split_pairs in {"train": pairs[:5], "val": pairs[5:6], "test": pairs[6:]}.items():
        (tmp_path / f"{split}.json").write_text(json.dumps(split_pairs))
    for a, b in [*pairs, *map(reversed, pairs)]:
        for frame in ("000.png", "012.png"):
            write_image(tmp_path / f"original_sequences/youtube/c23/frames/{a}/{frame}", False)
            write_image(tmp_path / f"manipulated_sequences/Deepfakes/c23/masks/{a}_{b}/{frame}", True)
            for method in ("Deepfakes", "FaceShifter"):
                write_image(tmp_path / f"manipulated_sequences/{method}/c23/frames/{a}_{b}/{frame}", True)
    masked = read_checked_manifest(tmp_path).groupby("generator")["mask"].count()
    assert masked.to_dict() == {"Deepfakes": 28, "FaceShifter": 0, "youtube": 0}
    for keep_split in (False, True):
        table = load(resolve(data=tmp_path, keep_split=keep_split, balance=False))
        pair = table.path.str.extract(r"frames/\d\d(\d)")[0]
        assert table.groupby(pair).split.nunique().max() == 1
    assert set(pair[table.split == "test"]) == {"6"}


def test_ai_face(tmp_path):
    for split in ("train", "test"):
        rows = pd.DataFrame(
            {"Image Path": [f"{split}{i}.png" for i in range(12)], "Target": [0, 1] * 6, "Skin Tone": 3}
        )
        rows.to_csv(tmp_path / f"{split}.csv", index=False)
        for path, fake, _ in rows.to_numpy():
            write_image(tmp_path / path, fake)
    assert set(read_checked_manifest(tmp_path)["skin tone"]) == {"3"}
    assert load(resolve(data=tmp_path, keep_split=True)).split.value_counts().to_dict() == {
        "test": 12,
        "train": 10,
        "val": 2,
    }


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("path,label,group\né.png,real,007\nb.png,fake,NA\n", "utf-8"),
        ("Path;LABEL;Group;;\r\n;;;;\r\né.png;Real;007;;\r\n\r\nb.png; Fake ;NA;;\r\n", "utf-8-sig"),
        ("My faces\n\npath\tlabel\tgroup\né.png\treal\t007\nb.png\tfake\tNA\n", "utf-16"),
        ('sep=;\n"path";"label";"group"\n"é.png";"real";"007"\n"b.png";"fake";"NA"', "cp1252"),
    ],
)
def test_manifest_dialects_and_encodings_are_read(tmp_path, text, encoding):
    write_image(tmp_path / "é.png", False)
    write_image(tmp_path / "b.png", True)
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    assert read_checked_manifest(tmp_path / "list.csv").set_index("name").group.to_dict() == {
        "real": "007",
        "fake": "NA",
    }


def test_deepfakedetection_is_not_one_group(tmp_path):
    for actor in range(1, 9):
        write_image(tmp_path / f"original_sequences/actors/c23/frames/{actor:02}__kitchen_pan/000.png", False)
        name = f"{actor:02}_{actor % 8 + 1:02}__kitchen_pan__ID{actor}"
        write_image(tmp_path / f"manipulated_sequences/DeepFakeDetection/c23/frames/{name}/000.png", True)
    table = read_checked_manifest(tmp_path)
    assert table.group.nunique() == 8
    assert (table.groupby("group").label.nunique() == 2).all()


def test_symlinked_class_directories_are_read_once(tmp_path):
    for i in range(5):
        write_image(tmp_path / f"real/{i}.png", False)
        write_image(tmp_path / f"fake/{i}.png", True)
    (tmp_path / "real/other").symlink_to(tmp_path / "fake")
    (tmp_path / "fake/other").symlink_to(tmp_path / "real")
    assert len(read_checked_manifest(tmp_path)) == 10


def test_non_utf8_file_name_is_read(tmp_path):
    write_image(tmp_path / "real" / os.fsdecode(b"caf\xe9.png"), False)
    write_image(tmp_path / "fake/b.png", True)
    table = build_manifest(resolve(data=tmp_path))
    assert [np.mean(open_image(path)) > 128 for path in table.path] == list(table.label > 0)
    assert len(table) == 2


def test_parquet_relative_paths_in_a_directory_with_brackets(tmp_path):
    write_image(tmp_path / "faces [v2]/a.png", False)
    write_image(tmp_path / "faces [v2]/b.png", True)
    images = [{"bytes": None, "path": name} for name in ("a.png", "b.png")]
    file = tmp_path / "faces [v2]/all.parquet"
    pd.DataFrame({"image": images, "label": ["real", "fake"]}).to_parquet(file)
    assert len(read_checked_manifest(file.parent)) == 2
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(RedError, match="all.parquet is truncated"):
        read_checked_manifest(file.parent)


def test_hugging_face_in_an_archive_with_several_configs(tmp_path, monkeypatch):
    write_image(tmp_path / "in/a.png", False)
    write_image(tmp_path / "in/b.png", True)
    archive = shutil.make_archive(tmp_path / "faces", "zip", tmp_path / "in")
    images = [{"bytes": None, "path": f"zip://{name}.png::{archive}"} for name in "ab"]

    def load_dataset(name, config):
        if config is None:
            raise ValueError(
                "Config name is missing. Please pick one among the available configs: ['v1', 'v2']"
            )
        if config == "v2":
            raise datasets.exceptions.DatasetNotFoundError("It is a gated dataset on the Hub.")
        return {"train": datasets.Dataset.from_dict({"image": images, "label": ["real", "fake"]})}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert len(read_checked_manifest("hf:a/b:v1")) == 2
    for source, hint in {
        "hf:a/b": "'v1', 'v2'.*:CONFIG",
        "hf:a/b:v2": "gated dataset.*hf auth login",
    }.items():
        with pytest.raises(RedError, match=hint):
            read_checked_manifest(source)


def test_kaggle_downloads_once_and_off_standard_output(tmp_path, monkeypatch, capfd):
    write_image(tmp_path / "real/a.png", False)
    active_downloads = []
    concurrency_counts = []

    def download_dataset(_):
        active_downloads.append(1)
        logging.getLogger("kagglehub").warning("Downloading")
        time.sleep(0.05)
        concurrency_counts.append(len(active_downloads))
        active_downloads.pop()
        return str(tmp_path)

    monkeypatch.setattr(kagglehub, "dataset_download", download_dataset)
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # threads that redirect it may restore it out of order
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(download_kaggle, ["a/b"] * 3)) == {tmp_path}
    assert concurrency_counts == [1, 1, 1]
    assert "Downloading" not in capfd.readouterr().out


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(RedError, match=r'pip install ".\[hf\]"'):
        read_checked_manifest("hf:a/b")


@pytest.mark.parametrize("name", ["validation.csv", "Valid.CSV", "dev.csv", "val_labels.csv", "eval-set.csv"])
def test_any_spelling_of_a_split_manifest_is_read(tmp_path, name, capfd):
    for number, manifest in enumerate(("train.csv", name, "test.csv", "extra.csv")):
        write_image(tmp_path / f"{number}.png", False)
        (tmp_path / manifest).write_text(f"path,label\n{number}.png,real\n")
    assert sorted(read_checked_manifest(tmp_path).split) == ["test", "train", "val"]
    messages = capfd.readouterr().err
    assert "1 images that the data set does not list" in messages
    assert "extra.csv" in messages


def test_images_are_identified_by_their_header(tmp_path, capfd):
    for path in ("real/a", "real/b.php", "fake/c.123", "fake/d.png"):
        write_image(tmp_path / path, "fake" in path)
    (tmp_path / "real/README").write_text("text")
    assert len(read_checked_manifest(tmp_path)) == 4
    assert "1 files that are not images" in capfd.readouterr().err


def test_a_mask_directory_of_photographs_is_read(tmp_path, capfd):
    for path in ("real/0.png", "real/mask/0.png", "mask/fake/1.png", "fake/0.png"):
        write_image(tmp_path / path, "fake" in path)
    (tmp_path / "fake/masks").mkdir()
    for name in ("0.png", "orphan.png"):
        Image.new("L", (8, 8), 255).save(tmp_path / "fake/masks" / name)
    table = read_checked_manifest(tmp_path)
    assert len(table) == 4
    assert list(table["mask"].dropna()) == [str(tmp_path / "fake/masks/0.png")]
    assert "1 masks that match no image" in capfd.readouterr().err


DIRECTORY_NAMES = st.sampled_from(["real", "fake", "mask", "Masks", "train", "test", "clip", "ai_faces"])
FILES = st.dictionaries(
    st.tuples(st.lists(DIRECTORY_NAMES, max_size=3).map(tuple), st.sampled_from(["a.png", "a", "b.dat"])),
    st.sampled_from(["photograph", "mask", "text"]),
    max_size=10,
)


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(files=FILES)
def test_no_file_is_dropped_uncounted(tmp_path_factory, capfd, files):
    root = tmp_path_factory.mktemp("tree")
    for (directories, name), kind in files.items():
        path = root.joinpath(*directories, name)
        write_image(path, False)
        if kind == "mask":
            Image.new("L", (8, 8), 255).save(path, "PNG")
        elif kind == "text":
            path.write_text("text")
    capfd.readouterr()
    table = read_image_folder(root, []).reindex(columns=["path", "mask"])
    skipped_count = sum(map(int, re.findall(r"Skipping (\d+)", capfd.readouterr().err)))
    assert len(table) + table["mask"].nunique() + skipped_count == len(files)


def write_clips(directory, clips):
    for clip in clips:
        for frame in range(3):
            write_image(directory / f"clip{clip}/{frame}.png", "fake" in directory.parts)


def test_ambiguous_subdirectories_stop_a_new_split(tmp_path):
    write_clips(tmp_path / "fake", range(6))
    for number in range(18):
        write_image(tmp_path / f"real/{number}.png", False)
    with pytest.raises(RedError, match="--group-by subfolder.*--group-by none"):
        load(resolve(data=tmp_path))
    table = load(resolve(data=tmp_path, group_by="subfolder", balance=False))
    assert table.groupby("subfolder").split.nunique().max() == 1
    assert len(load(resolve(data=tmp_path, group_by="none"))) == 36


def test_a_clip_disjoint_split_is_kept(tmp_path):
    for split, clips in {"train": range(5), "test": range(5, 7)}.items():
        write_clips(tmp_path / "deepfake_test" / split / "fake", clips)
        for number in range(9):
            write_image(tmp_path / f"deepfake_test/{split}/real/{number}.png", False)
    table = load(resolve(data=tmp_path, balance=False))
    assert table.groupby("subfolder").split.nunique().max() == 1
    assert (table.split == "test").equals(table.path.str.contains("/test/"))


def test_the_audit_escapes_control_characters(tmp_path, capfd):
    name = "\x1b[2J\x07\x9b"
    write_image(tmp_path / f"real/{name}.png", False)
    write_image(tmp_path / "fake/a.png", True)
    shutil.copyfile(tmp_path / f"real/{name}.png", tmp_path / "real/copy.png")
    for suffix in (".png", ".txt"):
        (tmp_path / "fake" / f"{name}{suffix}").write_text("text")
    output = format_audit(audit_source(resolve(data=tmp_path, skip_damaged=True))) + capfd.readouterr().err
    assert output.count("\\x1b") == 3
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("obstacle", ["index/facts-2.sqlite", "index/facts-2.sqlite/file"])
def test_an_unusable_cache_database_does_not_stop_indexing(tmp_path, monkeypatch, obstacle):
    monkeypatch.setenv("RED_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache" / obstacle).parent.mkdir(parents=True)
    (tmp_path / "cache" / obstacle).write_text("not a database")
    write_image(tmp_path / "data/real/a.png", False)
    assert len(read_checked_manifest(tmp_path / "data")) == 1


def test_mask_count_is_printed_once_per_process(tmp_path, capfd):
    write_faces(tmp_path, 4, size=32)
    for _ in range(2):
        assert build_manifest(resolve(data=tmp_path))["mask"].count() == 2
    assert capfd.readouterr().err.count("Using 2 files as masks.") == 1
