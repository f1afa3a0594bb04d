"""Labels from directory names, and the precedence of the `labels` setting."""

import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from conftest import run_cli
from test_sources import read_checked_manifest, write_image, write_parquet

from red.config import resolve
from red.data.manifest import build_manifest
from red.errors import RedError


def write_dataset_tree(root, is_fake_by_directory, count=3):
    for directory, fake in is_fake_by_directory.items():
        for i in range(count):
            write_image(root / directory / f"{i}.png", fake)
    return root


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "root, directories, labels",
    [
        ("deepfake_test", {"real": 0, "real_webcam": 0, "fake": 1}, "real_webcam=real"),
        ("deepfake_images", {"nature": 0, "ai": 1}, "nature=real"),
        ("ai_faces", {"0": 0, "1": 1}, "0=real,1=fake"),
        ("fake", {"real_ones": 0, "others": 1}, "real_ones=real,others=fake"),
    ],
)
def test_a_title_is_not_a_class(tmp_path, is_nested, root, directories, labels):
    source = tmp_path if is_nested else tmp_path / root
    write_dataset_tree(tmp_path / root, directories)
    with pytest.raises(RedError, match="Cannot tell what the labels"):
        read_checked_manifest(source)
    assert len(read_checked_manifest(source, labels=labels)) == 3 * len(directories)


def test_loose_images_are_counted_and_are_no_class(tmp_path, capfd):
    assert (
        len(read_checked_manifest(write_dataset_tree(tmp_path / "ai_data", {"real": 0, "fake": 1, ".": 0})))
        == 6
    )
    assert "Skipping 3 images" in capfd.readouterr().err


def test_single_class_directory_is_read(tmp_path):
    assert set(read_checked_manifest(write_dataset_tree(tmp_path / "Fake", {".": 1})).name) == {"fake"}
    nested = write_dataset_tree(tmp_path / "sets/fake", {"sd3": 1, "flux": 1})
    assert (
        len(read_checked_manifest(nested, labels="fake=fake"))
        == len(read_checked_manifest(nested.parent))
        == 6
    )


@pytest.mark.parametrize("seed", range(12))
def test_renaming_the_root_or_moving_the_tree_changes_nothing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    titles = ["faces", "fake", "real", "deepfake_test", "ai_data", "train", "Synthetic Images", "masks"]
    directories = {
        rng.choice(["real", "0_real", "Real/a", "x/genuine"]): 0,
        rng.choice(["fake", "AI/b", "y/1_fake"]): 1,
    }
    directories |= {rng.choice([".", "other", "real/more"]): 0}
    root = write_dataset_tree(tmp_path / "first", directories)
    outcomes = set()
    for i in range(4):
        parent = tmp_path / str(i) / rng.choice(titles)
        parent.mkdir(parents=True)
        root = shutil.move(root, parent / rng.choice(titles))
        try:
            outcomes.add(tuple(read_checked_manifest(root)[["sha", "name"]].itertuples(index=False)))
        except RedError as error:
            outcomes.add(str(error))
    assert len(outcomes) == 1


@pytest.mark.parametrize("has_skin_tone", [False, True])
def test_explicit_labels_override_a_known_layout(tmp_path, has_skin_tone):
    write_dataset_tree(tmp_path, {"a": 0, "b": 1}, 1)
    rows = pd.DataFrame({"image_path": ["a/0.png", "b/0.png"], "target": [1, 0]})
    if has_skin_tone:
        rows["Skin Tone"] = 3
    file = tmp_path / "list.csv"
    rows.to_csv(file, index=False)
    assert len(read_checked_manifest(file, labels="1=real,0=fake")) == 2
    if not has_skin_tone:
        with pytest.raises(RedError, match="--labels"):
            read_checked_manifest(file)


def test_skip_applies_to_a_directory_above_the_classes(tmp_path, capfd):
    write_dataset_tree(
        tmp_path,
        {f"{name}/{kind}": kind == "1_fake" for name in ("sd3", "flux") for kind in ("0_real", "1_fake")},
    )
    table = read_checked_manifest(tmp_path, labels="SD3=skip")
    assert len(table) == 6
    assert not table.path.str.contains("/sd3/").any()
    assert "Skipping 6" in capfd.readouterr().err
    for labels, message in {
        "sd4=skip": "No image has the label 'sd4'",
        "sd3=skp": "did you mean 'skip'",
    }.items():
        with pytest.raises(RedError, match=message):
            build_manifest(resolve(data=tmp_path, labels=labels))


@pytest.mark.parametrize("arguments", [["-1=skip,0=real,1=fake"], ["0=real", "-1=skip", "1=fake"]])
def test_a_negative_label_on_the_command_line(tmp_path, arguments, capsys):
    run_cli(
        "audit", write_dataset_tree(tmp_path, {"-1": 0, "0": 0, "1": 1}), "--labels", *arguments, "--json"
    )
    assert '"real": 3' in capsys.readouterr().out


def test_parquet_files_with_different_class_orders(tmp_path):
    for i, names in enumerate((["real", "fake"], ["fake", "real"])):
        feature = datasets.ClassLabel(names=names)
        write_parquet(
            tmp_path / f"train-{i}.parquet", [0, 0, 1], lambda n, names=names: names[n] == "fake", feature
        )
    assert read_checked_manifest(tmp_path).name.value_counts().to_dict() == {"real": 3, "fake": 3}
