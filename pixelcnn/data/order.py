"""Which images a step trains on: a pure function of the seed and the step."""

import functools

import numpy as np


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, examples: int) -> np.ndarray:
    # NumPy promises that RandomState's streams never change, and promises no such thing of Generator's.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def batch_indices(seed: int, step: int, examples: int, batch_size: int) -> np.ndarray:
    """Steps count from 1. Each epoch is a new shuffle, less the images that do not fill a batch."""
    epoch, batch = divmod(step - 1, examples // batch_size)
    return epoch_order(seed, epoch, examples)[batch * batch_size : (batch + 1) * batch_size]
