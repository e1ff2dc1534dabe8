"""The privacy that a site's data has paid, over all jobs and restarts."""

import math

from pydantic import BaseModel, ValidationError, field_validator

from fl_client.config import Privacy
from fl_client.memory import Memory
from fl_client.round import PrivateSteps
from fl_shared.accounting import Steps, epsilon_of, noise_for
from fl_shared.errors import StorageError, TaskError
from fl_shared.messages import Brief
from fl_shared.settings import Positive

KEY = "ledger.json"
PLANNED = 0.9
"""The part of a job's share that its rounds are to cost. The rest is for retrained ones."""


class Account(BaseModel):
    share: Positive
    noise_multiplier: Positive
    charges: list[Steps] = []

    @field_validator("charges")
    @classmethod
    def _check_charges(cls, charges: list[Steps]) -> list[Steps]:
        if not all(0 < rate <= 1 and noise > 0 and number > 0 for rate, noise, number in charges):
            raise ValueError("no steps have such a charge")
        return charges


class Book(BaseModel):
    accounts: dict[str, Account]

    @property
    def charges(self) -> list[Steps]:
        return [charge for account in self.accounts.values() for charge in account.charges]


class Ledger:
    def __init__(self, rule: Privacy, memory: Memory) -> None:
        self.rule, self.memory = rule, memory
        self.spent = epsilon_of(self._book().charges, rule.delta)

    def plan(self, brief: Brief, examples: int) -> PrivateSteps:
        """One round's steps, or a TaskError if the budget does not cover them."""
        rule, train, book = self.rule, brief.job.train, self._book()
        rate = min(train.batch_size / examples, 1.0)
        count = train.steps or (train.epochs or 1) * math.ceil(1 / rate - 1e-9)
        if (account := book.accounts.get(brief.id)) is None:
            account = book.accounts[brief.id] = self._open(rate, count * brief.job.rounds)
            self.memory[KEY] = book.model_dump_json().encode()
        steps = Steps(rate, account.noise_multiplier, count)
        for charges, limit, whose in (
            (book.charges, rule.epsilon, "this site's privacy budget"),
            (account.charges, account.share, "this job's share of the privacy budget"),
        ):
            if (cost := epsilon_of([*charges, steps], rule.delta)) > limit:
                raise TaskError(
                    f"{whose} is spent: one more round would bring epsilon to {cost:.3g},"
                    f" and the limit is {limit:.3g}"
                )
        return PrivateSteps(count, rate, account.noise_multiplier, rule.max_grad_norm)

    def charge(self, brief: Brief, taken: PrivateSteps) -> None:
        """Call it before anything that follows from the steps leaves the site."""
        book = self._book()
        charges = book.accounts[brief.id].charges
        steps = Steps(taken.sample_rate, taken.noise_multiplier, taken.count)
        if charges and charges[-1][:2] == steps[:2]:
            steps = steps._replace(number=steps.number + charges.pop().number)
        charges.append(steps)
        self.memory[KEY] = book.model_dump_json().encode()
        self.spent = epsilon_of(book.charges, self.rule.delta)

    def _open(self, rate: float, steps: int) -> Account:
        rule, left = self.rule, self.rule.epsilon - self.spent
        share = min(rule.epsilon_per_job or left, rule.epsilon)
        noise = noise_for(PLANNED * share, rule.delta, rate, steps) if left > 0 else None
        if noise is None:
            raise TaskError(
                f"this site's privacy budget is spent: epsilon is {self.spent:.3g}"
                f" of {rule.epsilon:.3g}, and the rest covers no job of this length"
            )
        return Account(share=share, noise_multiplier=noise)

    def _book(self) -> Book:
        try:
            return Book.model_validate_json(self.memory.get(KEY, b'{"accounts": {}}'))
        except ValidationError:
            raise StorageError(
                f"{KEY} in the site's state folder is damaged; restore it from a backup"
            ) from None
