"""The feature extractors, against the packages that define them."""

import hashlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny_images import filled, images
from torch import nn

from modegan import metrics
from modegan.metrics import Evaluator, extractors

CPU = torch.device("cpu")


@pytest.mark.parametrize("side", [20, 1024])
def test_pixels_resize_as_pillow_does(side):
    image = images(1, 0, side=side)
    planes = [Image.fromarray(p.float().numpy()).resize((32, 32), Image.BICUBIC) for p in image[0]]
    rows = extractors.create("pixels", None)([image[0], images(1, 1)[0], image[0]], CPU)
    assert np.abs(255 * rows[2].numpy() - np.clip(planes, 0, 255).ravel()).max() < 0.01


def test_inception_equals_torch_fidelity_with_shared_random_weights(tmp_path, monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3 as fidelity

    with monkeypatch.context() as patch:
        patch.setattr(fidelity, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(nn.Module, "load_state_dict", lambda *_: None)
        theirs = fidelity.FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"])
    for module in theirs.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            for tensor in module.weight, module.running_var:
                tensor.uniform_(0.8, 1.2)
            module.running_mean.normal_(0, 0.1)
    # It stands in for the published file, which is from before PyTorch's zip format.
    torch.save(theirs.state_dict(), tmp_path / "random.pth", _use_new_zipfile_serialization=False)
    digest = hashlib.sha256((tmp_path / "random.pth").read_bytes()).hexdigest()
    monkeypatch.setattr(extractors, "_PUBLISHED_INCEPTION", digest)
    state = torch.get_rng_state()
    ours = extractors.create("inception", tmp_path / "random.pth")
    assert torch.equal(state, torch.get_rng_state())
    batch = [images(1, 0, side=side)[0] for side in (32, 1024, 32)]
    rows = ours(batch, CPU)
    for image, row in zip(batch, rows, strict=True):
        for got, want in zip((row, row @ ours.head.T), theirs(image[None]), strict=True):
            assert (got - want).norm() < 1e-5 * want.norm()


def test_timm_from_a_file_and_its_inception_score(tmp_path):
    import timm

    model = timm.create_model("test_resnet.r160_in1k").eval()
    torch.save(model.state_dict(), tmp_path / "net.pth")
    fake = images(20, 2, side=160)
    options = {"features": "test_resnet.r160_in1k", "weights": tmp_path / "net.pth"}
    evaluator = filled(images(4, 1), fake, metrics=["is"], **options)
    with torch.no_grad():
        rows = model.forward_head(model.forward_features(fake / 127.5 - 1), pre_logits=True)
    torch.testing.assert_close(evaluator.metric_state["fake_features"][0], rows)
    assert evaluator.compute()["protocol"]["weights"] == "net.pth"
    expected = metrics.inception_score(rows @ model.fc.weight.T).mean
    assert evaluator.compute()["scores"]["is"] - 1 == pytest.approx(expected - 1, rel=1e-2)


def test_a_failed_download_is_an_error(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr(
        "torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", offline
    )
    with pytest.raises(OSError, match=r"cannot load 'inception' .* no route to host"):
        Evaluator()
    with pytest.raises(OSError, match="cannot load 'resnet19'"):
        Evaluator("resnet19")
    with pytest.raises(FileNotFoundError, match=r"absent.pth"):
        Evaluator(weights=tmp_path / "absent.pth")


def test_a_timm_name_takes_a_size(tmp_path):
    import timm

    model = timm.create_model("test_resnet.r160_in1k", num_classes=0).eval()
    torch.save(
        timm.create_model("test_resnet.r160_in1k").state_dict() | model.state_dict(),
        tmp_path / "net.pth",
    )
    evaluator = Evaluator("test_resnet.r160_in1k@32", weights=tmp_path / "net.pth")
    batch = images(3, 0, side=32)
    torch.testing.assert_close(evaluator.extract(batch), model(batch / 127.5 - 1))


def test_the_resizes_of_other_fid_packages():
    image = images(1, 0, side=400)
    planes = [
        Image.fromarray(p.float().numpy()).resize((299, 299), Image.BICUBIC) for p in image[0]
    ]
    clean = extractors.INCEPTION["inception-clean-fid"](image, CPU)[0].numpy()
    assert np.abs(clean - (np.clip(planes, 0, 255) - 128) / 128).max() < 1e-3
    plain = 2 * F.interpolate(image / 255, (299, 299), mode="bilinear", align_corners=False) - 1
    torch.testing.assert_close(extractors.INCEPTION["inception-pytorch-fid"](image, CPU), plain)


def test_large_photos_shrink_to_pixels(device):
    photo = torch.full((1, 3, 2000, 3000), 51, dtype=torch.uint8)
    assert Evaluator("pixels").extract(photo).cpu().numpy() == pytest.approx(0.2, abs=1e-5)


def test_tf32_is_off_while_features_are_extracted():
    conv, seen = torch.backends.cudnn.conv, []
    assert conv.fp32_precision == "tf32"  # PyTorch's default.
    Evaluator(lambda x: seen.append(conv.fp32_precision) or x).extract(images(2, 0))
    assert seen == ["ieee"] and torch.backends.cudnn.allow_tf32


@pytest.fixture
def dinov2(monkeypatch):
    """Puts one narrow block with random weights in place of the download. Returns it at 518 px."""
    import timm

    create, small = timm.create_model, {"depth": 1, "embed_dim": 12, "num_heads": 1}

    def seeded(name, pretrained, **options):
        torch.manual_seed(0)
        model = create(name, **small, init_values=1.0)
        if "img_size" in options:
            model.set_input_size(img_size=(224, 224))
        return model.eval()

    monkeypatch.setattr(timm, "create_model", seeded)
    return seeded(extractors.DINOV2["dinov2"], False)


def test_dinov2_places_its_patches_as_meta_does(dinov2):
    """Output cell i reads the 37 positions at (i + 0.5) * 37 / 16.1 - 0.5, by cubic convolution."""
    at = (torch.arange(16) + 0.5) * 2 / 16.1 - 1
    grid = torch.stack(torch.meshgrid(at, at, indexing="xy"), -1)[None]
    cells = dinov2.pos_embed[:, 1:].reshape(1, 37, 37, 12).permute(0, 3, 1, 2)
    cells = F.grid_sample(cells, grid, "bicubic", "border", align_corners=False).flatten(2).mT
    batch, config = images(2, 0), dinov2.pretrained_cfg
    large = [
        Image.fromarray(x.permute(1, 2, 0).numpy()).resize((224, 224), Image.BICUBIC) for x in batch
    ]
    x = torch.from_numpy((np.stack(large) / 255 - config["mean"]) / config["std"]).float()
    patches = dinov2.patch_embed.proj(x.permute(0, 3, 1, 2)).flatten(2).mT + cells
    token = (dinov2.cls_token + dinov2.pos_embed[:, :1]).expand(2, 1, 12)
    expected = dinov2.norm(dinov2.blocks(torch.cat([token, patches], 1)))[:, 0]
    torch.testing.assert_close(Evaluator("dinov2").extract(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("dinov2")
def test_statistics_from_the_dinov2_of_0_2_keep_their_network(tmp_path):
    old = filled(images(6, 1), images(6, 2), "vit_small_patch14_dinov2.lvd142m", metrics="fid")
    old.save_real(tmp_path / "old.npz")
    assert old.compute()["protocol"]["resize"] == "antialiased bicubic to 224 px"
    evaluator = Evaluator("dinov2", metrics="fid")
    with pytest.warns(UserWarning, match="timm's DINOv2"):
        evaluator.load_real(tmp_path / "old.npz")
    evaluator.update(images(6, 2), False, [0, 1, 2] * 2)
    assert evaluator.compute() == old.compute()
