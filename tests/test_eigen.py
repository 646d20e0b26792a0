"""Jacobi's method, which stands in for LAPACK in ONNX graphs."""

import pytest
import torch

from modegan.ops.eigen import jacobi


@pytest.mark.parametrize("n, rank", [(1, 1), (6, 0), (6, 2), (33, 33)])
def test_jacobi_equals_lapack(n, rank, monkeypatch):
    def plain_loop(unfinished, step, state):  # PyTorch's own compiles, which takes seconds.
        while unfinished(*state):
            state = step(*state)
        return state

    monkeypatch.setattr(torch, "while_loop", plain_loop)
    x = torch.randn(n, rank, dtype=torch.float64) * torch.logspace(0, -3, rank)
    for matrix in x @ x.T, torch.ones(n, n).double() - 2 * torch.eye(n):
        values, vectors = jacobi(matrix)
        got = values, vectors * values @ vectors.T, vectors.T @ vectors
        want = torch.linalg.eigvalsh(matrix), matrix, torch.eye(n).double()
        torch.testing.assert_close(got, want, rtol=0, atol=1e-11)
