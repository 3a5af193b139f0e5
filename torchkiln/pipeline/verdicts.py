"""Shows what a test found, and turns that into the run's success or failure."""

import os
from collections.abc import Callable
from pathlib import Path

from torchkiln.certify.verdict import Verdict, judge
from torchkiln.certify.waivers import to_paste, today
from torchkiln.errors import Failed
from torchkiln.formats.results import Check, Results

Show = Callable[[str, list[Results], Verdict], None]


def conclude(
    name: str, results: list[Results], folder: Path, show: Show, *, needs_level: bool
) -> None:
    """A level below `certify` is no failure here; it is `push` that refuses."""
    show(name, results, verdict := judge(results))
    evidence = f"The results are in {os.path.relpath(folder)}."
    if verdict.failures:
        names = ", ".join(check.label for check in verdict.failures)
        has_spec = not any(each.foreign for each in results)
        if has_spec and (waivers := to_paste(verdict.failures, today())):
            evidence += f"\nIf a finding is harmless, image.yaml can excuse just that:\n\n{waivers}"
        raise Failed(
            f"{name} failed {names}.", evidence, detail="\n".join(map(_why, verdict.failures))
        )
    if verdict.level is None and needs_level:
        missing = ", ".join(map(str, verdict.missing))
        raise Failed(f"{name} earned no level, because {missing} did not run.", evidence)


def _why(check: Check) -> str:
    known = f"\n  Likely cause: {check.cause}\n  Fix: {check.fix}" if check.cause else ""
    return f"{check.label}: {check.message}{known}"
