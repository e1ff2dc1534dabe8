"""The coordinator's decisions that need a disk or real work. `fl_server.clerk` carries them out."""

from dataclasses import dataclass
from typing import Any

from fl_server.coordinator.exchange import Answer
from fl_server.coordinator.records import Figures, Progress, RoundRecord, Visit
from fl_shared.errors import FedlaneError
from fl_shared.messages import Brief


@dataclass(frozen=True)
class Gathered:
    """The answers that a sum is taken over."""

    answers: list[Answer]
    excused: dict[str, str]
    unmasking: Any = None
    """Under a secure sum, what it takes to remove the masks."""


@dataclass(frozen=True)
class Save:
    """Store all of this in one transaction."""

    progress: Progress
    brief: Brief | None = None
    statistics: dict[str, Any] | None = None
    round: RoundRecord | None = None
    visits: tuple[Visit, ...] = ()
    site_metrics: dict[str, Figures] | None = None
    """Given when `progress.metrics` is a new evaluation."""


@dataclass(frozen=True)
class Inspect:
    """Make sure that the current version is whole, and that the disk has room for a round."""

    updates: int = 0


@dataclass(frozen=True)
class Found:
    """Write version 0 from a site's model. Gives the `Version` and the resident `File`."""

    answer: Answer


@dataclass(frozen=True)
class Harden:
    """Make these spooled answers outlast a power cut."""

    answers: list[Answer]


@dataclass(frozen=True)
class Combine:
    """Write the next version. Gives the `Version`, which is not current until it is saved."""

    gathered: Gathered
    population: int


@dataclass(frozen=True)
class Pool:
    """Add up metric sums. Gives the pooled figures, and each site's own."""

    gathered: Gathered


Action = Save | Inspect | Found | Harden | Combine | Pool


class Overflow(FedlaneError):
    """The result of `Combine` was not finite."""
