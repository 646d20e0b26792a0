"""The mode-seeking loss."""

import warnings
from collections.abc import Sequence

from torch import Tensor, nn

from modegan.losses import draws
from modegan.ops.mode_seeking import mode_seeking
from modegan.ops.tensors import check_device, check_draws, check_eps


def mode_seeking_loss(
    fakes: Sequence[draws.Draw],
    latents: Sequence[Tensor],
    eps: float = 1e-5,
    reduction: str = "mean",
) -> Tensor:
    """The function behind `ModeSeekingLoss`."""
    check_eps(eps)
    draws.check_reduction(reduction)
    draws.check_list("fakes", fakes)
    draws.check_list("latents", latents)
    scales = draws.by_scale("fakes", fakes)
    check_draws("latents", latents)
    check_device("latents", latents[0], "fakes", scales[0][0])
    have, want = (len(latents), latents[0].shape[0]), (len(fakes), scales[0][0].shape[0])
    if have != want:
        raise ValueError(f"latents must have the (draws, batch) of fakes, {want}, got {have}")
    if want[1] == 0:
        return draws.empty_batch_loss(scales, reduction)
    if all(z is latents[0] for z in latents):  # As in [torch.randn(n, 100)] * 2.
        warnings.warn("every draw has the same tensor of latents, so the loss is 0", stacklevel=2)
    losses = [mode_seeking(scale, list(latents), eps, reduction != "mean") for scale in scales]
    return draws.over_scales(losses, reduction)


class ModeSeekingLoss(nn.Module):
    """MSGAN's loss: 1 / t, where t = mean|I1 - I2| / mean|z1 - z2| + eps.

    `fakes` and `latents` are lists of m >= 2 draws (n, ...) for the same n conditions, and a draw
    of fakes may be a list of scales. The loss is averaged over pairs of draws and over scales.
    Below t = 0.01 it goes on as its tangent, so it stays under 200 and its slope stays bounded.
    Latents within eps of each other carry no signal, and their pair is left out.

    With reduction "mean", both means run over the whole batch, as published. "none" gives each
    condition's own loss, which shows collapse that the pooled one hides, and "sum" adds those.

    >>> import torch
    >>> z = [torch.zeros(4, 8), torch.ones(4, 8)]
    >>> ModeSeekingLoss()([0.5 * z[0], 0.5 * z[1]], z)
    tensor(2.0000)
    """

    def __init__(self, eps: float = 1e-5, reduction: str = "mean") -> None:
        super().__init__()
        check_eps(eps)
        draws.check_reduction(reduction)
        self.eps, self.reduction = eps, reduction

    def forward(self, fakes: Sequence[draws.Draw], latents: Sequence[Tensor]) -> Tensor:
        return mode_seeking_loss(fakes, latents, self.eps, self.reduction)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, reduction={self.reduction!r}"
