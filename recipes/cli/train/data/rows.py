"""Checked rows from a user's files, one at a time."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ....errors import BadInput
from ..config import Config
from .formats import READERS
from .lines import NOT_TEXT

FAILED_CELL = r"NaN|#N/A|#[A-Z/0]+[!?]"


class Row(NamedTuple):
    place: str
    text: str
    label: str | None


def read_rows(files: Sequence[str], config: Config) -> Iterator[Row]:
    labelled = config.task == "classification"
    columns = [config.text_column, config.label_column] if labelled else [config.text_column]
    for path in map(Path, files):
        empty = True
        for number, values in READERS[_kind(path)](path, columns, config.encoding):
            if all(map(_blank, values)):
                continue
            place, empty = f"{path}:{number}", False
            for column, value in zip(columns, values, strict=True):
                if _blank(value):
                    raise BadInput(f"{place}: {column!r} is empty. Fill it, or remove the row.")
            yield Row(
                place, _text(values[0], place), _label(values[1], place) if labelled else None
            )
        if empty:
            raise BadInput(f"{path}:1: the file has no rows. Check that it was written in full.")


def _kind(path: Path) -> str:
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Name the files in it, as in {path}/*.jsonl.")
    if not path.is_file():
        raise BadInput(f"{path}: there is no such file. In a container, check that it is mounted.")
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind not in READERS:
        raise BadInput(f"{path}: the name must end in one of {', '.join(READERS)}. Rename it.")
    return kind


def _blank(value: object) -> bool:
    nan = value != value  # How pandas writes a missing value.
    return value is None or nan or (isinstance(value, str) and not value.strip())


def _text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise BadInput(f"{place}: the text is {value!r:.40}, not a string. Check --text-column.")
    if found := NOT_TEXT.search(value):
        raise BadInput(f"{place}: the text holds {found[0]!a}, an invalid character. Remove it.")
    return value


def _label(value: object, place: str) -> str:
    """1, "1" and 1.0 are one label."""
    if not isinstance(value, str | int | float):
        raise BadInput(f"{place}: the label is {value!r:.40}. Give each row one word or number.")
    word = " ".join(unicodedata.normalize("NFKC", _text(str(value), place)).split())
    if re.fullmatch(FAILED_CELL, word):
        raise BadInput(f"{place}: the label {word!r} marks a missing value. Fill it in.")
    return re.sub(r"^(-?\d+)\.0$", r"\1", word)
