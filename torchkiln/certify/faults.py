"""A fault that a check found, with the names that a waiver can match."""

from collections.abc import Collection, Iterable
from typing import Self

NOT_TRIED = "Not tried"
"""Begins the line of a result that says what the check had to leave out."""
_MAX_SHOWN = 6


class Fault(str):
    """Its text, and the packages, modules or files that it is about, the most exact first."""

    names: tuple[str, ...]
    fix: str
    """In place of the check's own advice."""
    is_warning: bool

    def __new__(cls, text: str, *names: str, fix: str = "", is_warning: bool = False) -> Self:
        fault = super().__new__(cls, text)
        fault.names, fault.fix, fault.is_warning = tuple(filter(None, names)), fix, is_warning
        return fault


def listed(faults: Iterable[str]) -> str:
    texts = sorted(set(faults))
    more = f"; and {len(texts) - _MAX_SHOWN} more" if texts[_MAX_SHOWN:] else ""
    return "; ".join(text.rstrip(".") for text in texts[:_MAX_SHOWN]) + more


def described(faults: Collection[Fault], fix: str, sentence: str = "{}") -> str:
    fixes = dict.fromkeys(fault.fix or fix for fault in sorted(faults))
    return " ".join([f"{sentence.format(listed(faults))}.", *fixes]).strip()


def culprits(faults: Iterable[Fault]) -> list[str] | None:
    """None if no waiver could name them all. `only` splits its names at spaces and commas."""
    names = {
        each.names[0].replace(" ", "*").replace(",", "*") if each.names else "" for each in faults
    }
    return sorted(names) if all(names) else None
