"""Bad input raises an error that names the value."""

import re

import pytest
import torch

import modegan
from modegan import (
    ClassGroupedSampler,
    MinibatchStdDev,
    MMMLoss,
    ModeSeekingLoss,
    PixelNorm,
    ResizeConv2d,
)
from modegan.functional import resize_conv2d

X, W, Z = torch.zeros(4, 3, 5, 5), torch.zeros(2, 3, 3, 3), torch.zeros(4, 8)
LABELS = torch.tensor([0, 1, 0, 1])

ERRORS = [
    (lambda: PixelNorm()(X.long()), "torch.int64"),
    (lambda: PixelNorm()(X.numpy()), "ndarray"),
    (lambda: PixelNorm()(torch.zeros(7)), "(7,)"),
    (lambda: PixelNorm(eps=-1), "-1"),
    (lambda: MinibatchStdDev(0), "got 0"),
    (lambda: MinibatchStdDev()(X[:, :0]), "(4, 0, 5, 5)"),
    (lambda: MinibatchStdDev()(X, LABELS[:3]), "(3,)"),
    (lambda: MinibatchStdDev()(X, LABELS.float()), "torch.float32"),
    (lambda: MinibatchStdDev()(X, LABELS.to("meta")), "meta"),
    (lambda: MinibatchStdDev()(X, [0, 1, 0, 1]), "list"),
    (lambda: ResizeConv2d(3, 2, mode="bicubic"), "'bicubic'"),
    (lambda: ResizeConv2d(3, 2, scale_factor=0), "got 0"),
    (lambda: ResizeConv2d(3, 2, scale_factor=float("inf")), "got inf"),
    (lambda: ResizeConv2d(3, 2, align_corners=True), "'nearest'"),
    (lambda: ResizeConv2d(4, 2)(X), "(4, 3, 5, 5)"),
    (lambda: resize_conv2d(X[:, :, :0], W), "(4, 3, 0, 5)"),
    (lambda: resize_conv2d(X.double(), W), "torch.float64"),
    (lambda: resize_conv2d(X, W.to("meta")), "meta"),
    (lambda: resize_conv2d(X, W[0]), "(3, 3, 3)"),
    (lambda: resize_conv2d(X, W, torch.zeros(3)), "(3,)"),
    (lambda: resize_conv2d(X, W, padding_mode="wrap"), "'wrap'"),
    (
        lambda: resize_conv2d(X[..., :1], torch.zeros(2, 3, 5, 5), padding_mode="reflect"),
        "2 pixels",
    ),
    (lambda: modegan.EqualizedLinear(3, 3, lr_multiplier=0), "got 0"),
    (lambda: modegan.ConditionalBatchNorm2d(3, 2)(X, LABELS * 9), "got 9"),
    (lambda: modegan.ConditionalBatchNorm2d(3, 2)(X, -LABELS), "got -1"),
    (lambda: modegan.ConditionalBatchNorm2d(1, 2)(X, LABELS), "(4, 3, 5, 5)"),
    (lambda: modegan.SelfAttention2d(8)(X), "(4, 3, 5, 5)"),
    (lambda: modegan.InstanceNoise(-0.5), "-0.5"),
    (lambda: MMMLoss(form="paper"), "'paper'"),
    (lambda: MMMLoss(reduction="max"), "'max'"),
    (lambda: MMMLoss(alignment=-1), "got -1"),
    (lambda: MMMLoss()([X]), "2 draws, got 1"),
    (lambda: MMMLoss()([[]]), "[0]"),
    (lambda: MMMLoss()(X[:, :0]), "(4, 0, 5, 5)"),
    (lambda: MMMLoss()([X, X[:3]]), "(3, 3, 5, 5)"),
    (lambda: MMMLoss()([X, X.half()]), "torch.float16"),
    (lambda: MMMLoss()([[X, X], [X]]), "[2, 1]"),
    (lambda: MMMLoss()([[X, X[:2]], [X, X[:2]]]), "4 and 2"),
    (lambda: MMMLoss()(X, LABELS, real=X[:3]), "real_labels"),
    (lambda: MMMLoss()(X, real=X[:0]), "got 0"),
    (lambda: MMMLoss()(X, real=X[..., :4]), "(3, 5, 4)"),
    (lambda: MMMLoss()(X, real=X.byte()), "torch.uint8"),
    (lambda: MMMLoss()(X, real=X.to("meta")), "meta"),
    (lambda: MMMLoss()(X, real_labels=LABELS), "without real"),
    (lambda: ModeSeekingLoss()(X, Z), "Tensor"),
    (lambda: ModeSeekingLoss()([X], [Z]), "got 1"),
    (lambda: ModeSeekingLoss()([X, X], [Z, Z, Z]), "(3, 4)"),
    (lambda: ModeSeekingLoss()([X, X], [Z[:2], Z[:2]]), "(2, 2)"),
    (lambda: modegan.gradient_penalty(torch.sum, X, X[:2]), "(2, 3, 5, 5)"),
    (lambda: modegan.gradient_penalty(torch.detach, X, X), "not connected"),
    (lambda: modegan.r1_penalty(X.sum(), X), "requires_grad=False"),
    (lambda: ClassGroupedSampler(LABELS, 5), "got 5"),
    (lambda: ClassGroupedSampler(LABELS, 4.0), "got 4.0"),
    (lambda: ClassGroupedSampler([3, 3, 8], 2), "class 8 has 1"),
    (lambda: ClassGroupedSampler([0.5, 0.5], 2), "torch.float32"),
    (lambda: ClassGroupedSampler([], 2), "(0,)"),
]


@pytest.mark.parametrize("call, words", ERRORS, ids=[words for _, words in ERRORS])
def test_error_names_the_value(call, words):
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        call()
