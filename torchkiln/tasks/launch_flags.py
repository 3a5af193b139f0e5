"""Reads the values of `launch`'s flags."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from torchkiln.errors import BadInput

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MAX_DAYS = 365
_USUAL_GRACE_SECONDS = 120


def command_in(argv: Sequence[str]) -> Sequence[str]:
    """invoke's own `remainder` joins the words, and loses their quoting."""
    command = argv[argv.index("--") + 1 :] if "--" in argv else []
    if not (command and command[0]):
        raise BadInput("There is no command to run.", "Put it after `--`: -- torchrun train.py")
    if command[0].startswith("-"):
        raise BadInput(f"{command[0]} is not a command.", "Put the options before `--`.")
    return command


def grace_of(text: str, limit: int) -> int:
    if not text:
        return min(_USUAL_GRACE_SECONDS, limit // 10)
    if (seconds := seconds_of("--grace", text)) >= limit:
        raise BadInput("--grace is a part of --time, so it must be shorter.", "Raise --time.")
    return seconds


def seconds_of(flag: str, text: str) -> int:
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    require_form(flag, text, r"(\d{1,9}[dhms])+", "it with a unit, as in 90m, 12h or 1d12h")
    seconds = sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"(\d+)(\D)", text))
    if not 0 < seconds <= _MAX_DAYS * _UNITS["d"]:
        raise BadInput(f"{flag} cannot be {text!r}.", f"Write from 1s to {_MAX_DAYS}d.")
    return seconds


def variable_of(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    require_form(
        "--env", name, r"[A-Za-z_]\w*", "NAME=VALUE, with letters, digits and _ in the name"
    )
    if not has_value and name not in os.environ:
        raise BadInput(f"--env {name} has no value.", f"Write {name}=VALUE, or export {name}.")
    return name, value if has_value else os.environ[name]


def require_form(flag: str, value: str, pattern: str, form: str) -> None:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise BadInput(f"{flag} cannot be {value[:200]!r}.", f"Write {form}.")
