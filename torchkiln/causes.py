"""The cause and fix of a known error, from the table that `recipes doctor --explain` reads."""

import json
import re
from dataclasses import dataclass
from functools import cache

from torchkiln import bundled

_SEARCHED_CHARACTERS = 1 << 18
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,40}[mK]")


@dataclass(frozen=True)
class Explanation:
    cause: str
    fix: str
    evidence: str
    """The line that shows it."""


def explain(output: str, in_build: bool = False) -> Explanation | None:
    text = _COLOUR.sub("", output[-_SEARCHED_CHARACTERS:])
    for row in _table():
        if found := re.search(row["pattern"], text, re.IGNORECASE):
            fix = row.get("fix_in_build", row["fix"]) if in_build else row["fix"]
            line = text[text.rfind("\n", 0, found.end()) + 1 :].partition("\n")[0]
            return Explanation(found.expand(row["cause"]), found.expand(fix), line.strip())
    return None


@cache
def _table() -> list[dict[str, str]]:
    return list(json.loads((bundled.RECIPES / "doctor" / "causes.json").read_bytes()))
