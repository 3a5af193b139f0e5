"""A reader for each kind of file. Each yields line numbers with the wanted columns' values."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ....errors import BadInput
from ....machine import installed
from .lines import MAX_LINE_LENGTH, read_lines

Records = Iterator[tuple[int, list[object]]]
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20
COLUMN_FIX = "Name yours with --text-column or --label-column."


def read_text(path: Path, columns: Sequence[str], encoding: str) -> Records:
    if len(columns) > 1:  # Labels need a table, and spreadsheets do save those as .txt.
        yield from read_table(path, columns, encoding)
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        yield number, [line.rstrip()]


def read_json_lines(path: Path, columns: Sequence[str], encoding: str) -> Records:
    fix = "JSON Lines has one whole object on each line; `jq -c '.[]'` makes that of an array."
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}:{number}: {getattr(error, 'msg', error)}. {fix}") from None
        if not isinstance(record, dict):
            raise BadInput(f"{path}:{number}: not a JSON object. {fix}")
        values = list(record.values())
        yield number, [values[at] for at in _locate(columns, list(record), f"{path}:{number}")]


def read_table(path: Path, columns: Sequence[str], encoding: str) -> Records:
    csv.field_size_limit(MAX_LINE_LENGTH)
    lines = read_lines(path, encoding)
    skipped, head = 0, list[str]()
    for line in lines:
        if line.strip(DELIMITERS + ' "\n'):
            head = [line, *islice(lines, HEADER_SEARCH_LINES)]
            break
        skipped += 1
    if not head:
        return
    index, delimiter = _find_header(head, columns)
    header, above = _cells(head[index], delimiter), skipped + index + 1
    places = _locate(columns, header, f"{path}:{above}")
    body = chain(head[index + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=len(header) > 1, strict=True)
    for number, cells in _numbered(reader, path, above):
        filled = _trimmed(cell.strip() for cell in cells)
        if not filled or filled == header:
            continue
        if len(header) == 1:  # With one column, nothing shows which delimiter the writer meant.
            filled = [delimiter.join(_trimmed(cells)).strip()]
        elif not len(filled) <= len(header) <= len(cells):
            raise BadInput(
                f"{path}:{number}: the row has {len(cells)} cells, and the header {len(header)}. "
                f"Fill the row, or put quotes around a text that contains {delimiter!r}."
            )
        yield number, [filled[at] if at < len(filled) else "" for at in places]


def read_parquet(path: Path, columns: Sequence[str], encoding: str) -> Records:
    """Yields row numbers in place of line numbers."""
    if not installed("pyarrow"):
        raise BadInput(f"{path}: reading Parquet needs pyarrow. Add it to the image.")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            wanted = [names[at] for at in _locate(columns, names, str(path))]
            batches = file.iter_batches(256, columns=wanted, use_threads=False)
            for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield number, [row[name] for name in wanted]
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path}: cannot be read as Parquet: {error}") from None


READERS: dict[str, Callable[[Path, Sequence[str], str], Records]] = {
    ".txt": read_text,
    ".md": read_text,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
}


def _find_header(head: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The first line that names most of the columns, and the delimiter by which it does."""

    def rank_header(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = candidate
        cells = [_normalised(cell) for cell in _cells(head[index], delimiter)]
        return sum(_normalised(column) in cells for column in columns), -index, len(cells)

    return max(((index, one) for index in range(len(head)) for one in DELIMITERS), key=rank_header)


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return _trimmed(cell.strip() for cell in cells)
    return []


def _numbered(reader: Any, path: Path, above: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it begins."""
    number = above + 1
    try:
        for cells in reader:
            yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{path}:{number}: the row's quotes do not pair up ({error}). "
            'Close the quote, and write a quote inside a quoted text as "".'
        ) from None


def _locate(columns: Sequence[str], names: Sequence[str], place: str) -> list[int]:
    places = []
    for column in columns:
        found = [at for at, name in enumerate(names) if name == column] or [
            at for at, name in enumerate(names) if _normalised(name) == _normalised(column)
        ]
        if len(found) > 1:
            raise BadInput(f"{place}: {len(found)} columns are named {column!r}. Rename one.")
        if not found:
            present = ", ".join(repr(name[:30]) for name in names[:20]) or "none"
            raise BadInput(f"{place}: there is no column {column!r}, only {present}. {COLUMN_FIX}")
        places += found
    return places


def _normalised(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _trimmed(cells: Iterable[str]) -> list[str]:
    kept = list(cells)
    while kept and not kept[-1].strip():
        kept.pop()
    return kept
