"""Puts a command's options together: a recorded run's, then a file's, then the flags."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import config_file
from .config import add_flags
from .record import Record, trained_starts
from .values import number

Values = dict[str, Any]
# Giving the option on the left discards an underlying value of the one on the right.
SUPERSEDES = {"epochs": "steps", "model": "revision", "device": "ranks"}
_LENGTH = ("steps", "epochs")


class Stretch(NamedTuple):
    """Steps that are taken with the same options."""

    options: Values
    until: int | None = None


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    about = "a YAML file of options, or a name from `recipes library`; flags override it"
    parser.add_argument("--config", metavar="FILE", help=about)


def add_options(parser: argparse.ArgumentParser) -> None:
    unset = argparse.SUPPRESS
    parser.add_argument("--out", type=Path, default=unset, help="the run's folder; it resumes")
    add_config_flag(parser)
    parser.add_argument(
        "--from-record", type=Path, metavar="RUN.JSON", help="repeat that run; options override it"
    )
    add_flags(parser)
    parser.add_argument(
        "--profile",
        nargs="?",
        const="torch",
        default=unset,
        choices=config_file.PROFILERS,
        help="trace a few steps",
    )
    parser.add_argument("--dry-run", action="store_true", help="estimate the memory, and stop")
    parser.add_argument(
        "--gpu-memory",
        type=number(float, 1),
        metavar="GIB",
        help="with --dry-run: plan for GPUs of this size, which need not be here",
    )


def given(arguments: argparse.Namespace) -> Values:
    return _over(config_file.read(arguments.config) if arguments.config else {}, vars(arguments))


def stretches(record: Record | None, overrides: Values) -> list[Stretch]:
    """One, unless the recorded run was extended or changed midway."""
    if not record:
        return [Stretch(overrides)]
    starts = trained_starts(record, before=overrides.get("steps"))
    # Another length for the earlier stretches would change their learning rates.
    throughout = {name: value for name, value in overrides.items() if name not in _LENGTH}
    found = [Stretch(_over(starts[-1]["config"], overrides))]
    for start, following in zip(starts[-2::-1], starts[::-1], strict=False):
        if start["config"] != following["config"]:
            found.insert(0, Stretch(_over(start["config"], throughout), following["steps_done"]))
    return found


def _over(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Values:
    stale = {name for option, name in SUPERSEDES.items() if option in upper}
    return {**{name: value for name, value in lower.items() if name not in stale}, **upper}
