"""The privacy that subsampled Gaussian steps cost, by Rényi accounting."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from fl_shared.errors import require

ORDERS = (1.25, 1.5, 1.75, 2.25, 2.5, 2.75, 3.5, 4.5, *range(2, 64), 80, 96, 128, 256, 512, 1024)


class Steps(NamedTuple):
    """Steps that each draw a Poisson sample and add Gaussian noise to a clipped sum."""

    sample_rate: float
    noise_multiplier: float
    number: int


def epsilon_of(history: Iterable[Steps], delta: float) -> float:
    dp = _library()
    accountant = dp.rdp.RdpAccountant(ORDERS)
    for steps in history:
        if steps.number:
            noise = dp.GaussianDpEvent(steps.noise_multiplier)
            accountant.compose(dp.PoissonSampledDpEvent(steps.sample_rate, noise), steps.number)
    return float(accountant.get_epsilon(delta))


def noise_for(epsilon: float, delta: float, sample_rate: float, number: int) -> float | None:
    """The least noise multiplier that keeps these steps within epsilon, if there is one."""

    def fits(noise: float) -> bool:
        return epsilon_of([Steps(sample_rate, noise, number)], delta) <= epsilon

    low, high = 0.05, 1e4
    if not fits(high):
        return None
    while high > low * 1.001:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _library() -> Any:
    # It warns about each order that it has to leave out; the bound holds without them.
    logging.getLogger("absl").setLevel(logging.ERROR)
    return require("dp_accounting", "privacy")
