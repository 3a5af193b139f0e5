"""Reads a text file as editors save it."""

import codecs

from torchkiln.errors import BadInput
from torchkiln.parsing.location import Location

MAX_BYTES = 1_000_000


def read_text(where: Location) -> str:
    try:
        with where.file.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"This file cannot be read: {error.strerror}.", where=where) from None
    if len(content) > MAX_BYTES:
        raise BadInput(
            "This file is larger than the limit of 1 MB.",
            "Move long scripts and data to files of their own, and `copy` them.",
            where=where,
        )
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(
            "This line is not UTF-8 text.", "Save the file as UTF-8.", where=where.on_line(line)
        ) from None


def encoding_of(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
