"""The `[table]` of a job, and the defaults that come with it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fl_shared.settings import Settings

Column = Annotated[str, Field(min_length=1, max_length=200)]


class Table(Settings):
    target: Column
    numeric: list[Column] = Field(default=[])
    categorical: list[Column] = Field(default=[])
    model: Literal["linear", "mlp"] = "linear"


def with_table_defaults(job: dict[str, Any]) -> dict[str, Any]:
    return job
