"""Gives each label its class number."""

import re
import sys
from collections.abc import Sequence
from itertools import islice

from ....errors import BadInput
from .rows import Row

MAX_LABELS = 1_000_000
MAX_NOTES = 5


class Labels:
    """Numbers labels as they appear. Labels that differ only in case are one."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        self.names = list(known)
        self.closed = bool(known)
        self.numbers = {name.casefold(): number for number, name in enumerate(known)}
        self.spellings = set(known)
        self.seen_once: dict[int, str] = {}
        """The file and line of each label that has appeared only once."""

    def number(self, row: Row) -> int:
        if row.label is None:
            return 0
        number = self.numbers.get(row.label.casefold())
        if number is None:
            number = self._add(row.label, row.place)
            self.seen_once[number] = row.place
        else:
            self.seen_once.pop(number, None)
            if row.label not in self.spellings:
                _note(f"{row.place}: {row.label!r} counts as {self.names[number]!r}")
        self.spellings.add(row.label)
        return number

    def warn_of_rare_labels(self) -> None:
        """A label that appears only once is often a typo, or a row of totals."""
        for number, place in islice(self.seen_once.items(), MAX_NOTES):
            _note(f"{place}: only this row has the label {self.names[number]!r}. Is it a mistake?")
        if len(self.seen_once) > MAX_NOTES:
            _note(f"{len(self.seen_once) - MAX_NOTES:,} more labels have only one row")

    def _add(self, label: str, place: str) -> int:
        if self.closed:
            raise BadInput(
                f"{place}: the label {label!r} is not in the training data. "
                "Correct it, or add rows with it to --data."
            )
        if len(self.names) == MAX_LABELS:
            raise BadInput(f"{place}: there are over {MAX_LABELS:,} labels. Check --label-column.")
        self.numbers[label.casefold()] = len(self.names)
        self.names.append(label)
        return len(self.names) - 1


def in_class_order(names: Sequence[str], trained: Sequence[str]) -> list[str]:
    """The model's own order if it has the same labels. Else sorted, numerically if possible."""
    if sorted(name.casefold() for name in trained) == sorted(name.casefold() for name in names):
        return list(trained)
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        return sorted(names, key=int)
    return sorted(names, key=str.casefold)


def _note(text: str) -> None:
    print(text, file=sys.stderr)
