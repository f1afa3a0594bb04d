"""Each training setting takes effect or is an error, and a run is reused only under the same loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL

from red import data, models
from red.config import resolve
from red.config.experiments import expand_runs
from red.config.naming import get_resource_path
from red.data.images import open_image
from red.errors import RedError
from red.training import train
from red.training.redrawing import add_reconstructions, redraw
from red.training.setting_checks import check_settings_take_effect
from red.training.trainer import Trainer


@pytest.mark.parametrize(
    "settings, name",
    [
        ({"lambda_kl": 6}, "lambda_kl"),
        ({"lambda_cons": 1}, "lambda_cons"),
        ({"pgd_steps": 3}, "pgd_steps"),
        ({"eps_ramp": 2}, "eps_ramp"),
        ({"adv_train": "fast", "pgd_steps": 3}, "pgd_steps"),
        ({"adv_train": "pgd", "select": "auc"}, "select"),
        ({"degrade": False, "webp": 0.5}, "webp"),
        ({"self_blends": 0.5}, "self_blends"),
        ({"freeze_stages": 9}, "freeze_stages"),
    ],
)
def test_a_setting_without_effect_is_an_error(settings, name, tiny, tmp_path):
    with pytest.raises(RedError, match=f"{name}="):
        train(tiny(**settings), tmp_path / "run")


def test_every_profile_states_only_settings_that_take_effect():
    runs = [
        run
        for path in get_resource_path("profiles").glob("*.yaml")
        for run in expand_runs(resolve(profile=path.stem)).values()
    ]
    assert len(runs) > 30
    for run in runs:
        check_settings_take_effect(run)


@pytest.mark.parametrize(
    "first, second",
    [
        (torch.nn.CrossEntropyLoss(label_smoothing=0.1), torch.nn.CrossEntropyLoss(label_smoothing=0.2)),
        (torch.nn.CrossEntropyLoss(), torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))),
        (lambda z, y: F.cross_entropy(z, y), lambda z, y: F.multi_margin_loss(z, y)),
    ],
)
def test_another_custom_loss_does_not_reuse_a_run(first, second, tiny, tmp_path):
    cfg = tiny(epochs=1, max_samples=8)
    checkpoint = train(cfg, tmp_path, criterion=first)
    content = checkpoint.read_bytes()
    assert train(cfg, tmp_path, criterion=first).read_bytes() == content
    with pytest.raises(RedError, match="criterion"):
        train(cfg, tmp_path, criterion=second)


def test_reconstructions_are_stored_losslessly(tiny, tmp_path):
    AutoencoderKL(block_out_channels=[4], norm_num_groups=4, mid_block_add_attention=False).save_pretrained(
        tmp_path
    )
    cfg = tiny(redraw=1, autoencoders=str(tmp_path))
    manifest = add_reconstructions(data.load(cfg), cfg)
    reconstruction = manifest.iloc[-1]
    expected = redraw(open_image(manifest.crop[int(reconstruction.original)]), str(tmp_path), "cpu")
    assert np.array_equal(open_image(reconstruction.crop), expected)


def test_a_self_blend_differs_from_its_original_only_inside_its_mask(tiny):
    cfg = tiny(self_blends=1, align=False, flip=True, shift=0.05)
    manifest = data.load(cfg)
    trainer = Trainer(models.create_model(cfg), manifest, cfg)
    indices = np.concatenate(trainer.sampler.sample_batches(1))
    position = np.flatnonzero(indices >= len(manifest))[0]
    requests = [(int(index), (0,)) for index in indices[position - 1 : position + 1]]
    batch = next(trainer.loader.load_batches([requests]))
    difference = (batch.x[1] - batch.x[0]).abs().sum(0)
    assert batch.y.tolist() == [0, 1]
    assert batch.mask[0].max() == 0
    assert difference[batch.mask[1] > 0.5].mean() > 10 * difference[batch.mask[1] == 0].mean()


def test_frozen_stages_keep_their_weights_and_statistics(tiny, checkpoint, tmp_path):
    before = models.load(checkpoint).state_dict()
    after = models.load(
        train(tiny(model=checkpoint, freeze_stages=2, epochs=1, max_samples=8), tmp_path)
    ).state_dict()
    changed_layers = {name.split(".")[1] for name in before if not before[name].equal(after[name])}
    assert changed_layers == {"layer3", "layer4", "weight", "bias"}


def test_the_three_class_bundled_detector_fine_tunes_on_two_classes(faces, tmp_path):
    cfg = resolve(data=faces, model="bundled:detector", resize=32, epochs=0, align=False)
    assert models.load().classes == ["real", "artificial", "deepfake"]
    assert models.load(train(cfg, tmp_path)).classes == ["real", "fake"]
