"""Tokenised examples on disk, with constant-time random access. None is kept in memory."""

import json
import shutil
import struct
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....files import publish_folder

FORMAT = {"format": "torchkiln.tokens", "version": 1}
ENTRY = struct.Struct("<qii")  # Where an example's tokens start, their size in bytes, its label.


class Example(NamedTuple):
    tokens: Sequence[int]
    label: int = 0


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.about = json.loads((folder / "about.json").read_text())

    def __len__(self) -> int:
        return int(self.about["examples"])

    def read(self, numbers: Iterable[int]) -> list[Example]:
        examples = []
        with (
            (self.folder / "index").open("rb") as index,
            (self.folder / "tokens").open("rb") as data,
        ):
            for number in numbers:
                index.seek(number * ENTRY.size)
                start, size, label = ENTRY.unpack(index.read(ENTRY.size))
                data.seek(start)
                examples.append(Example(array("i", data.read(size)), label))
        return examples


def holds(folder: Path, source: object) -> bool:
    """Whether the folder was made from this source, by this version."""
    try:
        about = TokenStore(folder).about
    except (OSError, ValueError):
        return False
    return all(about.get(key) == value for key, value in (FORMAT | {"source": source}).items())


def write(folder: Path, source: object, examples: Iterable[Example], labels: list[str]) -> None:
    """`labels` is stored after the examples are consumed, so it may grow meanwhile."""
    temporary, count = folder.with_name(f"{folder.name}.draft"), 0
    temporary.mkdir(parents=True, exist_ok=True)
    try:
        with (temporary / "index").open("wb") as index, (temporary / "tokens").open("wb") as data:
            for example in examples:
                start = data.tell()
                size = data.write(array("i", example.tokens))
                index.write(ENTRY.pack(start, size, example.label))
                count += 1
        about: dict[str, Any] = {"source": source, "examples": count, "labels": labels}
        (temporary / "about.json").write_text(json.dumps(FORMAT | about))
        publish_folder(temporary, folder)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
