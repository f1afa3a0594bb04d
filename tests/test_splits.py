"""Properties of the split, on seeded random manifests."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from red.config import resolve
from red.config.experiments import expand_runs, get_run_directory
from red.config.settings import Config
from red.data.splits import split_manifest
from red.errors import RedError


def make_manifest(labels, files=None, groups=None):
    files = range(len(labels)) if files is None else files
    shas = [hashlib.sha256(str(file).encode()).hexdigest() for file in files]
    table = pd.DataFrame({"label": labels, "sha": shas, "group": groups, "split": None})
    perceptual_hashes = [hashlib.shake_128(sha.encode()).hexdigest(80) for sha in shas]
    return table.assign(
        looks=perceptual_hashes,
        path=table.index.astype(str),
        name=table.label.map(["real", "fake", "other"].__getitem__),
    )


@pytest.mark.parametrize("seed", range(12))
def test_split_is_disjoint_balanced_and_order_independent(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(200, 600)
    class_count = rng.integers(2, 4)
    files = rng.integers(3 * row_count, size=row_count)
    labels = np.where(rng.random(row_count) < 0.02, 0, files % class_count)
    groups = [
        f"g{rng.integers(row_count // 2)}" if rng.random() < seed % 3 / 2 else None for _ in range(row_count)
    ]
    table = make_manifest(labels, files, groups)
    result = split_manifest(table, Config())
    used = result[result.split != "unused"]
    assert len(result) == row_count
    assert used.sha.is_unique
    assert (used.groupby("group").split.nunique() == 1).all()
    assert (pd.crosstab(used.split, used.label).nunique(axis=1) == 1).all()
    assert not used.sha.isin(table.sha[table.groupby("sha").label.transform("nunique") > 1]).any()
    renamed = split_manifest(
        table.assign(path=rng.permutation(table.path)).sample(frac=1, random_state=seed), Config()
    )
    assert set(zip(used.sha, used.split)) == {
        row for row in zip(renamed.sha, renamed.split) if row[1] != "unused"
    }


def test_split_matches_its_recorded_digest():
    """Every committed result rests on this split: if this fails, the change is wrong."""
    table = split_manifest(make_manifest([0, 1] * 3000), Config())
    assert table.split.value_counts().to_dict() == {"train": 4200, "val": 900, "test": 900}
    assert hashlib.sha256("".join(table.path + table.split).encode()).hexdigest()[:12] == "06902001b6e4"


def test_training_seed_does_not_change_the_split():
    table = make_manifest([0, 1] * 50)
    assert split_manifest(table, Config(seed=1)).equals(split_manifest(table, Config(seed=2)))
    assert not split_manifest(table, Config(split_seed=1)).equals(split_manifest(table, Config()))


def test_a_kept_split_may_not_divide_a_group():
    table = make_manifest([0, 1] * 6, groups=list("aabbccddeeaa")).assign(split=["train"] * 8 + ["test"] * 4)
    for keep_split in (None, True):
        with pytest.raises(RedError, match="group 'a' in two splits"):
            split_manifest(table, Config(keep_split=keep_split))


@pytest.mark.parametrize("keep_split", [None, True])
@pytest.mark.parametrize("held_out_name", ["test", "val"])
def test_a_source_test_split_is_kept_whole(keep_split, held_out_name):
    table = make_manifest([0, 1] * 30 + [0] * 10 + [1] * 40).assign(
        split=["train"] * 60 + [held_out_name] * 50
    )
    result = split_manifest(table, Config(keep_split=keep_split))
    assert set(result.sha[result.split == "test"]) == set(table.sha[60:])
    assert result.split.value_counts().to_dict() == {"train": 50, "val": 10, "test": 50}


def test_a_source_without_a_split_is_split_beside_one_that_has_it():
    table = make_manifest([0, 1] * 40).assign(
        split=["train"] * 30 + ["test"] * 10 + [None] * 40, dataset=["a"] * 40 + ["b"] * 40
    )
    result = split_manifest(table, Config())
    assert set(result.sha[(result.split == "test") & (result.dataset == "a")]) == set(table.sha[30:40])
    assert result.split[result.dataset == "b"].value_counts().to_dict() == {"train": 28, "val": 6, "test": 6}


def test_the_paper_profiles_make_a_new_split():
    table = make_manifest([0, 1] * 50)
    expected = split_manifest(table, Config())
    for profile in ("paper", "full"):
        (keep_split,) = {run.keep_split for run in expand_runs(resolve(profile=profile)).values()}
        result = split_manifest(
            table.assign(split=["train"] * 50 + ["test"] * 50), Config(keep_split=keep_split)
        )
        assert result.split.equals(expected.split)


def test_no_keep_split_has_its_own_run_directory():
    assert (
        len({get_run_directory(resolve(data="faces", keep_split=value)) for value in (None, True, False)})
        == 3
    )


def test_default_run_directories_keep_their_released_names():
    for keep_split, expected in ((None, "7a622e"), (True, "1abc93")):
        cfg = resolve(data="d", model="spectral", image_size=32, epochs=1, keep_split=keep_split)
        assert get_run_directory(cfg).name == f"d-spectral-32px-1epochs-{expected}"
