"""Classifies a fault: new in the image, inherited from its base, or waived by the spec."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torchkiln.certify.faults import Fault, culprits, listed
from torchkiln.certify.image.examined import Examined
from torchkiln.certify.waivers import excuse
from torchkiln.formats.results import Waiver

__all__ = ["Blame", "Faults", "Reporter", "listed"]

Faults = Mapping[str, str]
"""What is wrong, by a key that names the same thing in the image and in its base."""


@dataclass(frozen=True)
class Reporter:
    check: str
    waivers: Sequence[Waiver]
    note: Callable[[str, object], None]

    def __call__(self, faults: Iterable[Fault], fix: str, sentence: str = "{}") -> None:
        """Fail on the faults that no waiver names. If none is left, the check goes on."""
        __tracebackhide__ = True
        left, excused = excuse(self.check, faults, self.waivers)
        if left:
            self.note("culprits", culprits(left))
            raise AssertionError(f"{sentence.format(listed(left))}. {fix}")
        if excused:
            self.note("waived", excused)


@dataclass(frozen=True)
class Blame:
    image: Examined
    base: Examined | None
    note_inherited: Callable[[str], None]
    report: Reporter

    def __call__(
        self, find: Callable[[Examined], Faults], fix: str, *, usual: bool = False
    ) -> None:
        """Fail on what `find` sees in the image and not in its base.

        `usual` faults are those that vendors ship with. Without a base they count as inherited.
        A waiver names a fault by its key, unless it is a `Fault`, which has names of its own.
        """
        __tracebackhide__ = True
        if not (faults := find(self.image)):
            return
        old = find(self.base) if self.base else faults if usual else {}
        new = [
            text if isinstance(text, Fault) else Fault(text, str(key))
            for key, text in faults.items()
            if key not in old
        ]
        hint = "" if self.base else " If its base has this fault, name that with --base."
        self.report(new, fix + hint)
        if not new:
            whose = (
                "As in the base" if self.base else "Taken to be the base's, since none was named"
            )
            self.note_inherited(f"{whose}: {listed(faults.values())}.")
