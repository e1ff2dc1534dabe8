"""The `table` of a site's config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fl_shared.settings import Count, Fraction, Settings

Text = Annotated[str, Field(min_length=1)]


class FileFormat(Settings):
    """What a file cannot always tell about itself."""

    header: list[Text] | None = None
    """The names of the columns, for a file that has none."""
    separator: Annotated[str, Field(pattern=r"^[\t !#-~]$")] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Text = "utf-8"
    sheet: Text | None = None
    missing: list[str] | None = None
    """The words for a gap, in place of the usual ones."""


class TableConfig(FileFormat):
    path: Text
    val_path: Text | None = None
    val_fraction: Fraction = 0.0
    val_seed: Annotated[int, Field(ge=0, strict=True)] = 0
    columns: list[Text] | None = None
    min_count: Count = 5

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.val_path and self.val_fraction:
            raise ValueError("val_path and val_fraction are both set; keep one")
        return self
