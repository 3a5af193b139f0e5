"""A run's figures with the machine that gave them, as JSON and as Markdown."""

import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

from benchmarks.figures import Figure

FORMAT = {"format": "torchkiln.bench", "version": 1}
_HEADER = ["Row", "Work", "torchkiln", "Baseline", "Runs", "Ratio", "Target", "Reached"]
_TARGETS = {
    "times less": "{limit:g} times less",
    "times more": "{limit:g} times more",
    "grows by": "at most {limit:g} times",
    "under": "under {limit:g} {unit}",
}


@dataclass(frozen=True)
class Conditions:
    started: str
    cpu: str
    cores: int
    memory_gb: int
    load: float
    """The load average before the first row."""

    @classmethod
    def now(cls) -> "Conditions":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
        return cls(
            started=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
            cpu=model[1] if model else platform.machine(),
            cores=os.cpu_count() or 1,
            memory_gb=round(psutil.virtual_memory().total / 1e9),
            load=round(os.getloadavg()[0], 2),
        )


@dataclass(frozen=True)
class Report:
    conditions: Conditions
    rows: Mapping[str, Sequence[Figure]]
    failures: Mapping[str, str]

    def as_data(self) -> dict[str, object]:
        figures = [
            {"row": row, **asdict(figure), "ratio": figure.ratio, "reached": figure.reached}
            for row, figures in self.rows.items()
            for figure in figures
        ]
        return FORMAT | asdict(self.conditions) | {"figures": figures, "failures": self.failures}

    def as_markdown(self) -> str:
        table = [_HEADER, ["---"] * len(_HEADER)]
        table += [_cells(row, figure) for row, figures in self.rows.items() for figure in figures]
        machine = self.conditions
        lines = [
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            f"Medians, with the range in brackets. Measured on {machine.started[:10]}",
            f"on {machine.cores} cores of {machine.cpu} with {machine.memory_gb} GB, using no GPU. "
            f"The load average before was {machine.load}.",
            *(f"\nThe row `{row}` did not finish: {why}" for row, why in self.failures.items()),
        ]
        return "\n".join(lines)


def _cells(row: str, figure: Figure) -> list[str]:
    target, ratio = figure.target, figure.ratio
    baseline = figure.baseline and f"{figure.against}: {_spread(figure.baseline, figure.unit)}"
    return [
        f"`{row}`",
        figure.work,
        _spread(figure.ours, figure.unit),
        str(baseline or ""),
        str(len(figure.ours)),
        "" if ratio is None else _number(ratio),
        _TARGETS[target.kind].format(limit=target.limit, unit=figure.unit).strip()
        if target
        else "",
        {True: "yes", False: "**no**", None: ""}[figure.reached],
    ]


def _spread(values: Sequence[float], unit: str) -> str:
    middle, least, most = map(_number, (statistics.median(values), min(values), max(values)))
    return f"{middle} {unit}".strip() + ("" if least == most else f" ({least} to {most})")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
