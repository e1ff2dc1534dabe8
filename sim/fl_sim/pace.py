"""The simulation's clock, and how fast and how reliable each client is."""

import time
from collections.abc import Sequence

import numpy as np

from fl_shared.errors import ConfigError
from fl_shared.seeds import seeded_generator

PerClient = float | Sequence[float] | np.ndarray
"""One value for all clients, or several that repeat over them."""


class Pace:
    """With speeds or dropout the clock is virtual. Otherwise it is real, but skips all waiting."""

    def __init__(self, speeds: PerClient | None, dropout: PerClient | None, seed: int) -> None:
        self.is_virtual = speeds is not None or dropout is not None
        self._speeds = _numbers("speeds", 1 if speeds is None else speeds)
        self._dropout = _numbers("dropout", dropout if dropout is not None else 0)
        if not all(1e-9 <= speed <= 1e9 for speed in self._speeds):
            raise ConfigError("a speed is rounds a second; give numbers from 1e-9 to 1e9")
        if not all(0 <= rate <= 1 for rate in self._dropout):
            raise ConfigError("a dropout rate is a chance; give numbers from 0 to 1")
        self._draws = seeded_generator(seed, "dropout")
        self._skipped = 0.0

    def now(self) -> float:
        return self._skipped + (0 if self.is_virtual else time.time())

    def skip_to(self, moment: float) -> None:
        if moment > self.now():
            self._skipped = moment - (0 if self.is_virtual else time.time() - 1e-3)

    def training_seconds(self, client: int) -> float:
        return 1 / self._speeds[client % len(self._speeds)] if self.is_virtual else 0

    def dropout_rate(self, client: int) -> float:
        return self._dropout[client % len(self._dropout)]

    def drops_out(self, client: int) -> bool:
        return self._draws.random() < self.dropout_rate(client)


def _numbers(what: str, given: PerClient) -> list[float]:
    try:
        if numbers := np.asarray(given, float).ravel().tolist():
            return numbers
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{what} is {given!r:.40}; give a number, or a list of numbers")
