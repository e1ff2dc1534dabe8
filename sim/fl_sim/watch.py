"""A deployed job waits for sites to be mended. A simulation has to know when to give up."""

import logging
from collections import Counter
from typing import NoReturn

from fl_server.coordinator.run import Run
from fl_shared.errors import FedlaneError
from fl_sim.orders import Fault

log = logging.getLogger(__name__)

TRIES = 3
"""A client that fails this often in a row is taken to be broken."""
WITNESSES = 100
"""When this many clients fail with no success between, the rest are not asked."""
ATTEMPTS = 50
WARNINGS = 5


class Watch:
    def __init__(self, run: Run) -> None:
        self.run = run
        buffer, clients = run.job.aggregate.buffer, run.job.clients
        self.needed = 1 if run.job.privacy else buffer.size if buffer else clients.quorum
        self._failures: Counter[str] = Counter()
        self._witnesses: set[str] = set()
        self._hopeless: dict[str, str] = {}
        self._latest: tuple[str, Fault] | None = None
        self._unreported: dict[str, str] = {}
        self._reported: set[str] = set()
        self._attempts = 0

    def rule_out(self, name: str, reason: str) -> None:
        self._hopeless[name] = reason

    def failed(self, name: str, fault: Fault, topic: str, holds_up: bool) -> None:
        self._latest = name, fault
        if fault.line not in self._reported:
            self._unreported.setdefault(fault.line, f"{name} failed in {topic}")
        if holds_up:
            self._failures[name] += 1
            self._witnesses.add(name)

    def succeeded(self, name: str) -> None:
        self._failures.pop(name, None)
        self._witnesses.clear()

    def progressed(self) -> None:
        """Faults are reported once the job has got past them, so a fatal one is told only once."""
        for line, place in list(self._unreported.items())[: WARNINGS - len(self._reported)]:
            log.warning("%s, and the job goes on: %s", place, line)
            self._reported.add(line)
        self._attempts, self._latest, self._unreported = 0, None, {}

    def check(self) -> None:
        if not (self._failures or self._hopeless) or not self.run.job.rounds:
            return
        names = [n for n in self.run.candidates() if self._failures[n] < TRIES]
        able = len([name for name in names if name not in self._hopeless])
        if len(self._witnesses) >= WITNESSES:
            self.give_up(f"{len(self._witnesses)} clients in a row failed")
        if able < self.needed:
            why = next((f"; {name} {reason}" for name, reason in self._hopeless.items()), "")
            self.give_up(f"a round needs {self.needed} clients, and {able} can train{why}")

    def idled(self) -> None:
        self._attempts += 1
        if self._attempts >= ATTEMPTS:
            self.give_up(f"it waited {ATTEMPTS} times for {self.run.waiting_for}; lower min")

    def give_up(self, why: str) -> NoReturn:
        heading = f"job {self.run.job.name} cannot go on"
        if self._latest is None:
            raise FedlaneError(f"{heading}: {why}")
        name, fault = self._latest
        raise FedlaneError(f"{heading} ({why}); {name}: {fault.line}") from fault.trace()
