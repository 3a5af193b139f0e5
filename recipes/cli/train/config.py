"""The options of a training run. One table serves the command line and the run's record."""

import argparse
import codecs
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ...errors import BadInput
from ...training.optimization import SCHEDULES
from ...training.strategies import STRATEGIES

TASKS = ("causal-lm", "masked-lm", "classification")
PRECISION_NAMES = ("fp32", "tf32", "bf16", "fp16", "fp8")
Parser = Callable[[str], object]


def _number(kind: type[int | float], least: float, most: float = 2**31) -> Parser:
    def parse(text: str) -> float:
        try:
            number = kind(text)
        except ValueError:
            number = math.nan
        if not least <= number <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least} to {most}")
        return number

    return parse


def _one_of(choices: Iterable[str]) -> Parser:
    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def _file(text: str) -> str:
    return str(Path(text).absolute())


def _name_or_path(text: str) -> str:
    return _file(text) if Path(text).exists() else text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
        return codecs.lookup(text).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding. Try cp1252") from None


def _option(default: Any, parse: Parser | None, about: str, *, fixed: bool = False) -> Any:
    """With `parse=None` it is a switch. A `fixed` option cannot change when a run resumes."""
    return field(default=default, metadata={"parse": parse, "about": about, "fixed": fixed})


_COUNT, _AMOUNT = _number(int, 1), _number(int, 0)


@dataclass(frozen=True)
class Config:
    task: str = _option("causal-lm", _one_of(TASKS), ", ".join(TASKS), fixed=True)
    model: str = _option(
        "", _name_or_path, "a Hugging Face name, a folder, or a config file", fixed=True
    )
    revision: str | None = _option(None, str, "the model's branch or commit on the hub")
    from_scratch: bool = _option(False, None, "take only the model's config", fixed=True)
    tokenizer: str | None = _option(None, _name_or_path, "if not the model's own", fixed=True)

    data: tuple[str, ...] = _option((), _file, "text, JSON Lines, CSV or Parquet files")
    eval_data: tuple[str, ...] = _option((), _file, "files to evaluate on")
    text_column: str = _option("text", str, "the column with the text", fixed=True)
    label_column: str = _option("label", str, "the column with the label", fixed=True)
    encoding: str = _option("utf-8", _encoding, "of files with no byte order mark", fixed=True)
    sequence_length: int | None = _option(
        None, _number(int, 4, 2**20), "tokens in a row: 512, or the model's limit", fixed=True
    )

    batch_size: int = _option(8, _number(int, 1, 2**20), "rows a step, over all ranks", fixed=True)
    accumulation: int = _option(1, _COUNT, "micro-batches in each step, on each rank")
    epochs: int = _option(1, _COUNT, "passes over the data")
    steps: int | None = _option(None, _COUNT, "steps in all, in place of --epochs")
    learning_rate: float = _option(5e-5, _number(float, 0), "AdamW's peak learning rate")
    schedule: str = _option("linear", _one_of(SCHEDULES), ", ".join(SCHEDULES))
    warmup: int = _option(0, _AMOUNT, "steps over which the learning rate rises")
    weight_decay: float = _option(0.01, _number(float, 0), "for AdamW")
    clip: float = _option(1.0, _number(float, 0), "the largest gradient norm, or 0 for no limit")
    seed: int = _option(0, _AMOUNT, "for new weights, order, masks and dropout", fixed=True)

    device: str | None = _option(None, _one_of(("cpu", "cuda")), "cuda if there is a GPU, else cpu")
    ranks: int | None = _option(None, _COUNT, "processes to start: one for each GPU")
    strategy: str | None = _option(None, _one_of(STRATEGIES), ", ".join(STRATEGIES))
    precision: str | None = _option(None, _one_of(PRECISION_NAMES), ", ".join(PRECISION_NAMES))
    activation_checkpointing: bool = _option(False, None, "recompute blocks, to save memory")
    whole_logits: bool = _option(False, None, "compute a language model's logits all at once")

    eval_every: int = _option(0, _AMOUNT, "steps between evaluations, or 0 for only the last")
    checkpoint_every: int = _option(500, _COUNT, "steps between checkpoints")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the run's folder; it resumes")
    parser.add_argument(
        "--from-record", type=Path, metavar="RUN.JSON", help="repeat that run; options override it"
    )
    for option in fields(Config):
        parse, about = option.metadata["parse"], option.metadata["about"]
        how: dict[str, Any] = {"type": parse} if parse else {"action": "store_true"}
        if option.default == ():
            how |= {"nargs": "+", "action": "extend", "metavar": "FILE"}
        about += f" (default: {option.default})" if option.default else ""
        parser.add_argument(flag(option.name), default=argparse.SUPPRESS, help=about, **how)
    parser.add_argument(
        "--profile", nargs="?", const="torch", choices=("torch", "nsys"), help="trace a few steps"
    )


def from_values(values: Mapping[str, Any]) -> Config:
    """Checks values that come from a record as strictly as those from the command line."""
    checked: dict[str, Any] = {}
    for option in fields(Config):
        value, parse = values.get(option.name), option.metadata["parse"]
        try:
            if value is not None and option.default == ():
                items = value if isinstance(value, list | tuple) else [value]
                checked[option.name] = tuple(parse(str(item)) for item in items)
            elif value is not None:
                checked[option.name] = parse(str(value)) if parse else bool(value)
        except argparse.ArgumentTypeError as error:
            raise BadInput(f"{flag(option.name)}: {error}") from None
    for name in ("model", "data"):
        if not checked.get(name):
            raise BadInput(f"{flag(name)} is missing. Give it, or repeat a run with --from-record.")
    return Config(**checked)


def fixed_options() -> list[str]:
    return [option.name for option in fields(Config) if option.metadata["fixed"]]
