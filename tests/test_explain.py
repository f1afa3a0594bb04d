import pytest
import torch
from conftest import run_cli
from pytorch_grad_cam import GradCAM, GradCAMPlusPlus, HiResCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

from red import models
from red.explain import saliency
from red.explain.attribution import MODEL_AGNOSTIC_METHODS
from red.explain.fidelity import compute_correlation, make_baseline_maps, score_against_mask
from red.explain.lrp import compute_relevance
from red.explain.methods import compute_stream_saliency
from red.files import read_csv
from red.models import checkpoints


def make_patch_images(count):
    """Return `count` noise images, of which every second has a red patch, their labels and their masks."""
    x = torch.rand(count, 3, 64, 64) / 4
    y = torch.arange(count) % 2
    masks = torch.zeros(count, 64, 64)
    for i, (top, left) in enumerate(torch.randint(40, (count, 2))):
        masks[i, top : top + 24, left : left + 24] = y[i]
    x[:, 0] += 0.7 * masks
    return x, y, masks


@pytest.mark.parametrize("name", ["xception", "resnet50", "vit_b16", "resnet50+vit_b16"])
def test_saliency_localizes_the_discriminative_patch(name):
    torch.manual_seed(0)
    model = models.build(name, small=True, pretrained=False, image_size=64).train()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(100 if name == "vit_b16" else 40):
        x, y, _ = make_patch_images(16)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    x, y, masks = make_patch_images(40)
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    scores = score_against_mask(saliency(model, x[y == 1]), masks[y == 1])
    assert scores["pointing"].mean() >= 0.8
    assert scores["ef"].mean() > 0.5
    if name in ("resnet50", "vit_b16"):
        for method in ("lrp", "lime", "shap", "rise"):
            maps = saliency(model, x[1:8:2], method)
            assert score_against_mask(maps, masks[1:8:2])["ef"].nanmean() > 0.3, method
    assert model.training
    for parameter, gradient in zip(model.parameters(), gradients):
        assert parameter.requires_grad
        assert parameter.grad.equal(gradient)


def reshape_tokens(tokens):
    return tokens[:, 1:].unflatten(1, (4, 4)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "method, cam_class", [("gradcam", GradCAM), ("gradcam++", GradCAMPlusPlus), ("hirescam", HiResCAM)]
)
@pytest.mark.parametrize("name", ["resnet50", "vit_b16"])
def test_cams_match_pytorch_grad_cam(name, method, cam_class):
    torch.manual_seed(0)
    model = models.build(name, small=True, pretrained=False, image_size=64)
    x = make_patch_images(6)[0]
    layer = model.net.layer4 if name == "resnet50" else model.net.blocks[-1].norm1
    reshape = None if name == "resnet50" else reshape_tokens
    expected = torch.from_numpy(
        cam_class(model, [layer], reshape_transform=reshape)(x, [ClassifierOutputTarget(1)] * 6)
    )
    agreement = compute_correlation(saliency(model, x, method), expected)
    assert agreement.isfinite().any()
    assert (agreement[expected.flatten(1).any(1)] > 0.99).all()


@pytest.mark.parametrize(
    "name",
    ["test_efficientnet", "test_convnext", "swin_tiny_patch4_window7_224", "deit_tiny_distilled_patch16_224"],
)
def test_other_timm_models_have_maps(name):
    torch.manual_seed(0)
    maps = saliency(models.build(name, pretrained=False, image_size=64), make_patch_images(4)[0])
    assert maps.shape == (4, 64, 64) and maps.max() == 1


def test_a_fusion_has_a_map_for_each_stream():
    model = models.build(
        "resnet50+vit_b16+spectral", small=True, pretrained=False, image_size=64, fusion="concat"
    )
    assert [
        (stream.name, stream.spectral) for stream in compute_stream_saliency(model, make_patch_images(2)[0])
    ] == [
        ("resnet50", False),
        ("vit_b16", False),
        ("spectral", True),
    ]


@pytest.mark.usefixtures("real_charts")
def test_blank_maps_are_counted_and_have_an_ef_of_zero(checkpoint, faces, tmp_path):
    model = models.load(checkpoint)
    model.head.weight.data.zero_()
    checkpoints.save_checkpoint(tmp_path / "constant.pt", model)
    run_cli(
        "explain", tmp_path / "constant.pt", "--data", faces, "--explain-samples", 4, "--outdir", tmp_path
    )
    fidelity = read_csv(tmp_path / "fidelity.csv")
    gradcam = fidelity[fidelity["map"] == "gradcam"]
    blob = fidelity[fidelity["map"] == "blob"]
    assert list(gradcam.images) == ["real", "fake", "masked", "blend", "control"]
    assert (gradcam.blank == gradcam.n).all()
    assert gradcam[["deletion", "stability"]].isna().all(axis=None)
    assert gradcam.ef[-3:].tolist() == [0, 0, 0]
    assert gradcam.ef_n[-3:].equals(gradcam.n[-3:])
    assert blob.ef.notna().sum() == 3
    assert (tmp_path / "errors.png").exists()


def test_a_blank_map_lowers_the_mean_ef():
    masks = make_patch_images(4)[2][1::2]
    maps = torch.stack([masks[0], torch.zeros(64, 64)])
    for name, scores in score_against_mask(maps, masks).items():
        assert scores.tolist() == pytest.approx([1, 0]), name


def test_the_random_baseline_does_not_depend_on_the_batch():
    x = make_patch_images(3)[0]
    expected = make_baseline_maps(x, 0)["random"]
    torch.testing.assert_close(make_baseline_maps(x[1:], 0)["random"], expected[1:])
    assert not torch.equal(expected[0], expected[1])


def test_lime_detects_a_weak_effect_and_is_zero_for_a_constant_score():
    x = torch.zeros(1, 3, 16, 16)
    x[0, 0, 4, 10] = 1
    weights = MODEL_AGNOSTIC_METHODS["lime"](lambda images: 1e-3 * images[:, 0, 4, 10], x)[0]
    assert weights.max() > 0 and divmod(int(weights.argmax()), 8) == (2, 5)
    assert not MODEL_AGNOSTIC_METHODS["lime"](lambda images: torch.full((len(images),), 0.3), x).any()


@pytest.mark.parametrize("need_weights", [True, False])
def test_attnlrp_rules_apply_inside_multihead_attention(need_weights):
    torch.manual_seed(0)
    attention = nn.MultiheadAttention(4, 1, batch_first=True).eval()
    x = torch.rand(2, 5, 4)

    def score_with_module(tokens):
        return attention(tokens, tokens, tokens, need_weights=need_weights)[0].sum((1, 2))

    def score_with_functions(tokens):
        q, k, v = nn.functional.linear(tokens, attention.in_proj_weight, attention.in_proj_bias).chunk(3, -1)
        return attention.out_proj((q @ k.mT / 2).softmax(-1) @ v).sum((1, 2))

    torch.testing.assert_close(
        compute_relevance(score_with_module, x), compute_relevance(score_with_functions, x)
    )
