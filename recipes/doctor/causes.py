"""Known errors, each with its cause and fix. The host reads the same table, causes.json."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TABLE = Path(__file__).with_name("causes.json")
EVIDENCE_LENGTH = 300


@dataclass(frozen=True)
class Explanation:
    cause: str
    fix: str
    evidence: str


def explain(text: str) -> Explanation | None:
    return next(explanations(text), None)


def explanations(text: str) -> Iterator[Explanation]:
    """Every match, in the table's order: specific causes first, and their consequences last."""
    for pattern, cause, fix in _table():
        if found := pattern.search(text):
            yield Explanation(found.expand(cause), found.expand(fix), _line_of(found))


@functools.cache
def _table() -> list[tuple[re.Pattern[str], str, str]]:
    rows = json.loads(TABLE.read_text(encoding="utf-8"))
    return [(re.compile(row["pattern"], re.IGNORECASE), row["cause"], row["fix"]) for row in rows]


def _line_of(found: re.Match[str]) -> str:
    text, end = found.string, found.end()
    before = text[max(0, end - EVIDENCE_LENGTH) : end].rpartition("\n")[2]
    return (before + text[end : end + EVIDENCE_LENGTH].partition("\n")[0]).strip()
