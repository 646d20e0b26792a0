"""Draws differ in the latent alone."""

import random

import numpy as np
import torch
import torch.nn.functional as F

from modegan import take_draws


def test_draws_differ_in_z_alone(device):
    def generate(z):
        return F.dropout(z + torch.randn(64), 0.5) + random.random() + np.random.rand()

    z, other = torch.randn(2, 64)
    first, second, third = take_draws(generate, [z, other, z])
    assert torch.equal(first, third)
    assert not torch.equal(first, second)
    assert not torch.equal(first, take_draws(generate, [z, z])[0])  # The generators moved on.


def test_noise_on_a_gpu_is_replayed_for_latents_on_the_cpu(monkeypatch):
    gpus = [torch.Generator().manual_seed(i) for i in range(2)]
    for name, stand_in in {
        "is_initialized": lambda: True,
        "device_count": lambda: len(gpus),
        "get_rng_state": lambda index: gpus[index].get_state(),
        "set_rng_state": lambda state, index: gpus[index].set_state(state),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    a, b = take_draws(lambda z: z + torch.randn(8, generator=gpus[1]), list(torch.zeros(2, 8)))
    assert a.any() and torch.equal(a, b)
