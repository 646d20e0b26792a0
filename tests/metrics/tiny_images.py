"""Small images and evaluators that the metrics' tests share."""

import numpy as np
import torch
from PIL import Image

from modegan.metrics import Evaluator

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "grey": (120,) * 3}


def images(count, seed, channels=3, side=8):
    pixels = np.random.RandomState(seed).randint(0, 256, (count, channels, side, side), np.uint8)
    return torch.from_numpy(pixels)


def corner(x):
    return x[:, :, :2, :2]


def filled(real=None, fake=None, features=corner, **options):
    evaluator = Evaluator(features, **options)
    for side, batch, seed in (True, real, 1), (False, fake, 2):
        batch = images(90, seed) if batch is None else batch
        evaluator.update(batch, side, torch.arange(len(batch)) % 3)
    return evaluator


def noisy(name, count, seed):
    noise = np.random.default_rng([seed, *COLOURS[name]]).integers(-40, 40, (count, 8, 8, 3))
    return (noise + COLOURS[name]).astype("u1")


def write(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{i:03}.png")
