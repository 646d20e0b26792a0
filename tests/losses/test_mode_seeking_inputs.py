import pytest
import torch

from modegan import ModeSeekingLoss


def test_one_tensor_of_latents_for_every_draw_is_reported():
    with pytest.warns(UserWarning, match="same tensor of latents"):
        assert ModeSeekingLoss()(list(torch.randn(2, 4, 6)), [torch.randn(4, 3)] * 2) == 0
