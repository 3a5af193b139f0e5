"""Reads the values of flags. invoke's own conversion ends in a traceback on bad input."""

import re

from torchkiln.errors import BadInput


def whole_number(flag: str, value: str | int, least: int, most: int) -> int:
    text = str(value)  # a task that calls one of ours may pass a number
    if not (re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most):
        fix = f"Write a number from {least} to {most}."
        raise BadInput(f"{flag} cannot be {text[:40]!r}.", fix)
    return int(text)


def node_count(text: str, most: int = 9999) -> int:
    return whole_number("--nodes", text, 1, most)


def gpu_count(text: str) -> int | None:
    """None leaves it to the image and the launcher."""
    return whole_number("--gpus-per-node", text, 0, 99) if text != "" else None
