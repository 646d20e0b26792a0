"""A tiny data set in MNIST's file format."""

import gzip

import numpy as np


def write_idx(folder, pack):
    arrays = {
        "images-idx3": np.arange(16 * 28 * 28).reshape(16, 28, 28),
        "labels-idx1": np.arange(16) % 2 * 5,
    }
    for name, array in arrays.items():
        raw = (
            np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            + array.astype("u1").tobytes()
        )
        path = folder / f"train-{name}-ubyte{'.gz' * pack}"
        path.write_bytes(gzip.compress(raw) if pack else raw)
