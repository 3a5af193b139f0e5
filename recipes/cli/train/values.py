"""Parsers for the options' values. Each takes the text that a user typed."""

import argparse
import codecs
import math
from collections.abc import Callable, Iterable
from pathlib import Path

from ...training.strategies import STRATEGIES

Parser = Callable[[str], object]
OFFERED_STRATEGIES = [name for name, entry in STRATEGIES.items() if entry.any_model]


def number(kind: type[int | float], least: float, most: float = 2**31) -> Parser:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least} to {most}")
        return value

    return parse


def one_of(choices: Iterable[str]) -> Parser:
    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def switch(text: str) -> bool:
    return one_of(("true", "false", "yes", "no"))(text.lower()) in ("true", "yes")


def strategy(text: str) -> object:
    if text in STRATEGIES and text not in OFFERED_STRATEGIES:
        raise argparse.ArgumentTypeError(f"{text} takes no transformers model. Use fsdp")
    return one_of(OFFERED_STRATEGIES)(text)


def steps_or_share(text: str) -> int | float:
    try:
        if text.strip().isdecimal():
            return int(text)
        if 0 <= (share := float(text.removesuffix("%")) / (100 if "%" in text else 1)) < 1:
            return share
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is neither a number of steps nor a share below 1, such as 0.03 or 3%"
    )


def path(text: str) -> str:
    return str(Path(text).expanduser().absolute())


def name_or_path(text: str) -> str:
    return path(text) if Path(text).expanduser().exists() else text


def encoding(text: str) -> str:
    try:
        "".encode(text)
        return codecs.lookup(text).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding. Try cp1252") from None
