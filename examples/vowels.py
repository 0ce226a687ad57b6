"""The Japanese Vowels recordings: nine speakers, each saying /ae/.

An utterance is 7 to 29 frames of 12 cepstrum coefficients. The data is by Mineichi Kudo,
Jun Toyama and Masaru Shimbo ("Multidimensional Curve Classification Using
Passing-Through Regions", Pattern Recognition Letters 20, 1999). It comes from the UCI
Machine Learning Repository, by way of the sktime package.
"""

from typing import NamedTuple

import numpy as np
from sktime.datasets import load_japanese_vowels

FEATURES = 12
SPEAKERS = 9


class Split(NamedTuple):
    x: np.ndarray  # [utterances, frames, FEATURES], padded with zeros
    lengths: np.ndarray  # [utterances]
    speakers: np.ndarray  # [utterances], from 0 to SPEAKERS - 1


def load() -> tuple[Split, Split]:
    """Returns the standard training and test splits.

    Both are standardized with the mean and the standard deviation of the training frames.
    """
    train, test = (load_japanese_vowels(split=s, return_type="df-list") for s in ("train", "test"))
    frames = np.concatenate(train[0])

    def pad(utterances: list[np.ndarray], labels: np.ndarray) -> Split:
        lengths = np.array([len(utterance) for utterance in utterances], np.int32)
        x = np.zeros((len(lengths), lengths.max(), FEATURES), np.float32)
        for row, utterance in zip(x, utterances, strict=True):
            row[: len(utterance)] = (np.asarray(utterance) - frames.mean(0)) / frames.std(0)
        return Split(x, lengths, labels.astype(np.int32) - 1)

    return pad(*train), pad(*test)
