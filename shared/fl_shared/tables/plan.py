"""What the sites of a job agreed on: how a row becomes numbers, and the model's shape.

The export holds it as `preprocessing.json`.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fl_shared.messages import Message
from fl_shared.tables.settings import (
    CATEGORIES,
    COLUMNS,
    FEATURES,
    MAGNITUDE,
    TEXT_LENGTH,
    Bounds,
    Column,
    Hidden,
    Number,
    Table,
)

Label = Annotated[str, Field(min_length=1, max_length=TEXT_LENGTH)]


class Numeric(Message):
    """A value is clipped to the bounds, and becomes (value - mean) / scale. A gap becomes 0."""

    name: Column
    mean: Number
    scale: Annotated[float, Field(ge=0.1 / MAGNITUDE, le=10 * MAGNITUDE)]
    bounds: Bounds | None = None


class Categorical(Message):
    """A value becomes a 1 in its category's place. A gap, or any other value, sets none."""

    name: Column
    categories: list[Label] = Field(max_length=CATEGORIES)


class Classes(Message):
    name: Column
    classes: list[Label] = Field(min_length=2, max_length=CATEGORIES)
    merged: dict[Label, Label] = Field(default={})
    """The class of each value that is not a class by itself."""

    @model_validator(mode="after")
    def _check_merged(self) -> Self:
        if not set(self.merged.values()) <= set(self.classes):
            raise ValueError("a value is merged into a class that does not exist")
        return self


class Plan(Message):
    format: Literal[1] = 1
    numeric: list[Numeric] = Field(max_length=COLUMNS)
    categorical: list[Categorical] = Field(max_length=COLUMNS)
    target: Classes | Numeric
    hidden: Hidden
    rows: Annotated[int, Field(ge=1, le=10**15)] | None = None
    """The training rows of all sites, where they told them."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if not 0 < self.features <= FEATURES:
            raise ValueError(
                f"the columns and their categories make {self.features} inputs, and a model takes"
                f" 1 to {FEATURES}; choose other columns, or list their categories"
            )
        return self

    @property
    def features(self) -> int:
        return len(self.numeric) + sum(len(column.categories) for column in self.categorical)

    @property
    def outputs(self) -> int:
        """Two classes need one output: the log odds of the second."""
        classes = len(self.target.classes) if isinstance(self.target, Classes) else 1
        return classes if classes > 2 else 1

    def misfit(self, table: Table) -> str | None:
        """The first key of a job's `[table]` that asks for something else than this plan."""
        classes = self.target.classes if isinstance(self.target, Classes) else []
        fits = {
            "target": self.target.name == table.target,
            "numeric": {column.name for column in self.numeric} == set(table.numeric),
            "categorical": {column.name for column in self.categorical} == set(table.categorical),
            "model or hidden": self.hidden == table.layers,
            "kind": table.stated_kind in (None, "classification" if classes else "regression"),
            "classes": not table.classes
            or [*map(str.casefold, table.listed_classes)] == [*map(str.casefold, classes)],
        }
        return next((key for key, fit in fits.items() if not fit), None)
