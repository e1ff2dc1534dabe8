"""The coordinator's decisions that need a disk or real work. `fl_server.clerk` carries them out."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from fl_server.coordinator.exchange import Answer
from fl_server.coordinator.records import Figures, Progress, RoundRecord, Visit
from fl_shared.errors import FedlaneError
from fl_shared.messages import Brief
from fl_shared.secure.fixed_point import Scale
from fl_shared.secure.stages import Group, Revealed, Summed


class FixedSum(BaseModel):
    """A secure sum whose survivors are fixed. It holds no secret, and is part of `Progress`."""

    kind: Summed
    round: int
    exchange: str
    group: Group
    scale: Scale
    weight: int
    """The survivors' total."""
    sizes: dict[str, int]
    """Of each survivor's spooled frame."""
    dropped: list[str]
    """The sites whose masks are in the survivors' answers, and do not cancel."""
    excused: dict[str, str]


@dataclass(frozen=True)
class Unmasking:
    sum: FixedSum
    revealed: dict[str, Revealed]


@dataclass(frozen=True)
class Gathered:
    """The answers that a sum is taken over."""

    answers: list[Answer]
    excused: dict[str, str]
    unmasking: Unmasking | None = None
    """Under a secure sum, what it takes to remove the masks."""


@dataclass(frozen=True)
class Inspect:
    """Make sure that the current version is whole, and that the disk has room for a round."""

    updates: int = 0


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
    after: Inspect | None = None
    """What must hold first. As one action, the two cost one trip to a thread."""


@dataclass(frozen=True)
class Found:
    """Write version 0 from a site's model. Gives the `Version` and the resident `File`."""

    answer: Answer


@dataclass(frozen=True)
class Harden:
    """Make these spooled answers outlast a power cut."""

    answers: list[Answer]


@dataclass(frozen=True)
class Reopen:
    """After a restart, find the answers that were hardened, by site and size. Gives them."""

    kind: Summed
    sizes: dict[str, int]


@dataclass(frozen=True)
class Combine:
    """Write the next version. Gives the `Version`, which is not current until it is saved."""

    gathered: Gathered
    population: int


@dataclass(frozen=True)
class Pool:
    """Add up metric sums. Gives the pooled figures, and each site's own."""

    gathered: Gathered


Action = Save | Inspect | Found | Harden | Reopen | Combine | Pool


class Overflow(FedlaneError):
    """The result of `Combine` was not finite."""
