"""Eigenvalues and eigenvectors of a symmetric matrix, also in ONNX, which has no such operator."""

import torch
from torch import Tensor

from modegan.ops.dispatch import is_exporting

_MOST_SWEEPS = 30  # About ten are enough.


def eigvalsh(matrix: Tensor) -> Tensor:
    return jacobi(matrix)[0] if _for_onnx() else torch.linalg.eigvalsh(matrix)


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return jacobi(matrix) if _for_onnx() else torch.linalg.eigh(matrix)


def _for_onnx() -> bool:
    return is_exporting() and torch.onnx.is_in_onnx_export()


def jacobi(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh` by Jacobi's method: one loop, whose graph is the same at any size.

    Round r rotates each row i with row (r - i) mod n, so n rounds reach every pair.
    """
    rows = torch.arange(matrix.shape[0], device=matrix.device)
    count, off_diagonal = rows.max() + 1, rows[:, None] != rows

    def unfinished(r: Tensor, a: Tensor, basis: Tensor) -> Tensor:
        squares = a * a
        return ((squares * off_diagonal).sum() > 1e-26 * squares.sum()) & (r < _MOST_SWEEPS * count)

    def step(r: Tensor, a: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        others = (r + count - rows) % count
        gap, twice = a[others, others] - a[rows, rows], a[rows, others] + a[others, rows]
        sign = torch.where(gap == 0, (others - rows).to(a.dtype), gap).sign()
        below = gap.abs() + (gap * gap + twice * twice).sqrt()
        tangent = (sign * twice / (below + (below == 0)))[:, None]
        cosine = 1 / (1 + tangent * tangent).sqrt()

        def rotated(x: Tensor) -> Tensor:
            return cosine * (x - tangent * x[others])

        return r + 1, rotated(rotated(a).T.contiguous()), rotated(basis)

    start = rows.new_zeros(()), matrix.detach().double(), (~off_diagonal).double()
    _, diagonal, basis = torch.while_loop(unfinished, step, start)
    values, order = diagonal[rows, rows].sort()
    return values.to(matrix.dtype), basis[order].T.to(matrix.dtype)
