"""The 1,797 handwritten digits of 8 × 8 pixels that scikit-learn ships."""

import functools

import numpy as np
from sklearn.datasets import load_digits

HELD_OUT = 500

Images = tuple[np.ndarray, np.ndarray]


@functools.cache
def _shuffled() -> Images:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.images[order] / 16).astype(np.float32), digits.target[order].astype(np.int32)


def held_out() -> Images:
    images, labels = _shuffled()
    return images[:HELD_OUT], labels[:HELD_OUT]


def training_batch(seed: int, size: int) -> Images:
    images, labels = _shuffled()
    rows = np.random.default_rng(seed).integers(HELD_OUT, len(labels), size)
    return images[rows], labels[rows]
