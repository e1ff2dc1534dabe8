"""The `table` of a site's config."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fl_shared.settings import Count, Fraction, Settings

Text = Annotated[str, Field(min_length=1)]


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError('this is no text encoding; write one such as "cp1252"') from None
    return name


def _check_separator(separator: str) -> str:
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
        raise ValueError('write one character, such as ";", or "\\t" for a tab')
    return separator


def _check_header(names: list[str]) -> list[str]:
    if not any(map(str.strip, names)):
        raise ValueError("it names no column; list the names in the file's order")
    return names


class FileFormat(Settings):
    """What a file cannot always tell about itself."""

    header: Annotated[list[str], AfterValidator(_check_header)] | None = None
    """The names of the columns, for a file that has none."""
    separator: Annotated[str, AfterValidator(_check_separator)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] = "utf-8"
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
