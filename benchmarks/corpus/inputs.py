"""The sizes that all builders share, and seeded inputs. Images have their channels last."""

from typing import NamedTuple

import numpy as np

WIDTH, INNER, WORDS, POSITIONS, CLASSES = 16, 24, 40, 32, 5
LAYERS, HEADS, KV_HEADS = 2, 4, 2
HEAD_WIDTH = WIDTH // HEADS
BATCH, STEPS = 2, 6


class Real(NamedTuple):
    shape: tuple

    def draw(self, rng):
        return rng.standard_normal((BATCH, *self.shape), np.float32)


class Ids(NamedTuple):
    count: int
    steps: int = STEPS

    def draw(self, rng):
        return rng.integers(0, self.count, (BATCH, self.steps), np.int32)


class Mask(NamedTuple):
    steps: int = STEPS

    def draw(self, rng):
        # Packages disagree about a query that may read no key, so the first step is always kept.
        mask = (rng.random((BATCH, self.steps)) < 0.7).astype(np.int32)
        mask[:, 0] = 1
        return mask


def image(size, channels=3):
    return (Real((size, size, channels)),)


TEXT = (Ids(WORDS),)
MASKED_TEXT = (*TEXT, Mask())
SEGMENTED_TEXT = (*MASKED_TEXT, Ids(2))
TWO_TEXTS = (*TEXT, Ids(WORDS, 5))
SPEECH = (Real((10, 7)), *TEXT)
SERIES = (Real((5, 3)),)
VIDEO = (Real((3, 5, 6, 2)),)
QUERIES_AND_MEMORY = (Real((5, WIDTH)), Real((7, WIDTH)))


def draw(inputs, seed):
    rng = np.random.default_rng(seed)
    return tuple(each.draw(rng) for each in inputs)


def channels_first(x, *others):
    return np.moveaxis(x, -1, 1), *others
