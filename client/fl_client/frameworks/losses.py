"""The losses that a task can name. Each means the same in every framework."""

from typing import ClassVar

from fl_shared.metrics import Outputs
from fl_shared.settings import Fraction, Option, Positive


class Loss(Option):
    outputs: ClassVar[Outputs | None] = None
    """What it takes the model's outputs to be."""


class CrossEntropy(Loss):
    name = "cross_entropy"
    outputs = "logits"
    label_smoothing: Fraction = 0.0


class Nll(Loss):
    name = "nll"
    outputs = "log_probabilities"


class Bce(Loss):
    name = "bce"
    outputs = "probabilities"


class BceWithLogits(Loss):
    name = "bce_with_logits"
    outputs = "logits"


class Mse(Loss):
    name = "mse"


class Mae(Loss):
    name = "mae"


class Huber(Loss):
    name = "huber"
    delta: Positive = 1.0


COMMON_LOSSES = (CrossEntropy, Nll, Bce, BceWithLogits, Mse, Mae, Huber)
