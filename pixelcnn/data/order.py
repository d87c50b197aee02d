"""Which images a step trains on: a pure function of the seed, the step, and where the run started."""

import functools
from typing import NamedTuple

import numpy as np


class Position(NamedTuple):
    """Where a run stands in its data after a step. Only a branch starts anywhere but at zero.

    Each epoch is a new shuffle, less the images at its end that do not fill a batch.
    """

    step: int = 0
    epoch: int = 0
    offset: int = 0  # the images of that epoch that are used
    images: int = 0  # those of all steps so far

    def advanced_to(self, step: int, examples: int, batch_size: int) -> "Position":
        taken, left = step - self.step, (examples - self.offset) // batch_size
        images = self.images + taken * batch_size
        if taken <= left:
            return Position(step, self.epoch, self.offset + taken * batch_size, images)
        epochs, batch = divmod(taken - left - 1, examples // batch_size)
        return Position(step, self.epoch + 1 + epochs, (batch + 1) * batch_size, images)

    def last_step_of(self, epochs: int, examples: int, batch_size: int) -> int:
        """The step that ends that many epochs."""
        return self.step + (examples - self.offset) // batch_size + (epochs - self.epoch - 1) * (examples // batch_size)


BEGINNING = Position()


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, examples: int) -> np.ndarray:
    # NumPy promises that RandomState's streams never change, and promises no such thing of Generator's.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def batch_indices(seed: int, step: int, examples: int, batch_size: int, start: Position = BEGINNING) -> np.ndarray:
    """Steps count from 1."""
    end = start.advanced_to(step, examples, batch_size)
    return epoch_order(seed, end.epoch, examples)[end.offset - batch_size : end.offset]
