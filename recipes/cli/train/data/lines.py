"""The lines of a text file, however it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ....errors import BadInput

MAX_LINE_LENGTH = 2**24
# UTF-32's byte order mark begins with UTF-16's, so it is tested first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Every kind of line ending comes as \\n, and byte order marks are gone."""
    number = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            start = raw.peek(4)
            encoding = next((e for mark, e in MARKS.items() if start.startswith(mark)), encoding)
            # Bad bytes are let through, to be reported with their line.
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while line := text.readline(MAX_LINE_LENGTH + 1):
                number += 1
                _check(line, f"{path}:{number}", encoding)
                # Joined files have a mark in the middle. Old DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"{path}:{number + 1}: cannot be read: {cause}.") from None


def _check(line: str, place: str, encoding: str) -> None:
    if len(line) > MAX_LINE_LENGTH:
        raise BadInput(f"{place}: the line has over {MAX_LINE_LENGTH:,} characters. Split it.")
    if found := NOT_TEXT.search(line):
        likely = "utf-16-le" if "\0" in line else "cp1252"
        raise BadInput(
            f"{place}: byte {ord(found[0]) & 0xFF:#04x} is not {encoding} text. "
            f"Save the file as UTF-8, or name its encoding, such as --encoding {likely}."
        )
