"""The options of a training run. One table serves the command line, files and the run's record."""

import argparse
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ...errors import BadInput
from ...training.optimization import SCHEDULES
from . import values
from .values import OFFERED_STRATEGIES, Parser, number, one_of, switch

TASKS = ("causal-lm", "sft", "masked-lm", "classification")
PRECISION_NAMES = ("fp32", "tf32", "bf16", "fp16", "fp8")
TRACKERS = ("tensorboard", "wandb", "mlflow", "none")
READING = (
    *("text_column", "label_column", "encoding", "documents", "quotes"),
    *("plain_labels", "rules"),
)
"""The options that say what the files mean. A prepared folder brings its own."""
SHAPING = ("task", "sequence_length", "packing")
"""Those that say what the rows become. A run and its prepared folder must agree on them."""
LEARNING = (
    *("learning_rate", "schedule", "warmup", "weight_decay"),
    *("decay_norms", "clip", "balancing_loss"),
)
"""Those that may change midway, and then change what is learned."""


def _option(default: Any, parse: Parser, about: str, *, fixed: bool = False) -> Any:
    """A `fixed` option cannot change when a run resumes. One with no `about` has no flag."""
    return field(default=default, metadata={"parse": parse, "about": about, "fixed": fixed})


def _choice(default: Any, choices: Iterable[str], about: str = "", *, fixed: bool = False) -> Any:
    return _option(default, one_of(choices), about + ", ".join(choices), fixed=fixed)


_COUNT, _AMOUNT, _REAL = number(int, 1), number(int, 0), number(float, 0)


@dataclass(frozen=True)
class Config:
    task: str = _choice("causal-lm", TASKS, fixed=True)
    model: str = _option(
        "", values.name_or_path, "a Hugging Face name, a folder, or a config file", fixed=True
    )
    revision: str | None = _option(None, str, "the model's branch or commit on the hub")
    from_scratch: bool = _option(False, switch, "take only the model's config", fixed=True)
    tokenizer: str | None = _option(None, values.name_or_path, "if not the model's own", fixed=True)

    data: tuple[str, ...] = _option((), values.path, "files, folders, patterns, or prepared data")
    eval_data: tuple[str, ...] = _option((), values.path, "the same, to evaluate on")
    text_column: str | tuple[str, ...] = _option(
        "text", str, "the column with the text; twice for pairs", fixed=True
    )
    label_column: str = _option("label", str, "the column with the label", fixed=True)
    encoding: str = _option(
        "utf-8", values.encoding, "of files with no byte order mark", fixed=True
    )
    sequence_length: int | None = _option(
        None, number(int, 4, 2**20), "tokens in a row: 512, or the model's limit", fixed=True
    )

    batch_size: int = _option(8, number(int, 1, 2**20), "rows a step, over all ranks", fixed=True)
    accumulation: int = _option(1, _COUNT, "micro-batches in each step, on each rank")
    epochs: int = _option(1, _COUNT, "passes over the data")
    steps: int | None = _option(None, _COUNT, "steps in all, in place of --epochs")
    learning_rate: float = _option(5e-5, _REAL, "AdamW's peak learning rate")
    schedule: str = _choice("linear", SCHEDULES)
    warmup: float = _option(0, values.steps_or_share, "steps, or a share of them such as 0.03")
    weight_decay: float = _option(0.01, _REAL, "for AdamW")
    clip: float = _option(1.0, _REAL, "the largest gradient norm, or 0 for no limit")
    seed: int = _option(0, _AMOUNT, "for new weights, order, masks and dropout", fixed=True)

    device: str | None = _option(None, one_of(("cpu", "cuda")), "cuda if there is a GPU, else cpu")
    ranks: int | None = _option(None, _COUNT, "processes to start: one for each GPU")
    strategy: str | None = _option(None, values.strategy, ", ".join(OFFERED_STRATEGIES))
    precision: str | None = _choice(None, PRECISION_NAMES)
    activation_checkpointing: bool = _option(False, switch, "recompute blocks, to save memory")
    whole_logits: bool = _option(False, switch, "compute a language model's logits all at once")

    eval_every: int = _option(0, _AMOUNT, "steps between evaluations, or 0 for only the last")
    checkpoint_every: int = _option(500, _COUNT, "steps between checkpoints")

    documents: str | None = _choice(
        None, ("lines", "paragraphs", "files"), "what a text file's documents are: ", fixed=True
    )
    quotes: str | None = _choice(None, ("csv", "text"), "what a table's quotes are: ", fixed=True)
    plain_labels: bool = _option(False, switch, "every label is a class, however odd", fixed=True)
    chat_template: str | None = _option(None, values.path, "a Jinja file, if not the tokenizer's")
    packing: bool = _option(False, switch, "put several whole examples in a row", fixed=True)
    rules: int = _option(2, number(int, 1, 2), "")
    """A run that began with the first release has 1, and goes on reading its files as it did."""

    lora_rank: int = _option(0, number(int, 0, 4096), "train adapters of this rank", fixed=True)
    lora_alpha: float | None = _option(None, _REAL, "their scale: twice the rank", fixed=True)
    lora_dropout: float = _option(0.0, number(float, 0, 0.9), "on their input", fixed=True)
    lora_targets: tuple[str, ...] = _option((), str, "layers: all linear ones", fixed=True)
    lora_export: str = _choice("merged", ("merged", "adapter"))

    decay_norms: bool = _option(True, switch, "decay norms and biases too")
    balancing_loss: float = _option(0.0, _REAL, "its weight, for a mixture of experts")
    compile: bool = _option(False, switch, "run each block through torch.compile")
    export_dtype: str = _choice("fp32", ("fp32", "bf16", "fp16"))
    report_to: tuple[str, ...] = _choice((), TRACKERS)

    @property
    def text_columns(self) -> tuple[str, ...]:
        return (self.text_column,) if isinstance(self.text_column, str) else self.text_column

    @property
    def is_causal(self) -> bool:
        return self.task in ("causal-lm", "sft")

    @property
    def is_one_stream(self) -> bool:
        """Whether the documents are joined, and cut into rows wherever a row is full."""
        return self.task == "causal-lm" and not self.packing

    def warmup_steps(self, steps: int) -> int:
        return math.ceil(round(self.warmup * steps, 6)) if self.warmup < 1 else int(self.warmup)


OPTIONS = {option.name: option for option in fields(Config)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def takes_several(name: str) -> bool:
    return name == "text_column" or OPTIONS[name].default == ()


def parse(name: str, value: object) -> Any:
    """Raises ArgumentTypeError."""
    one = OPTIONS[name].metadata["parse"]
    if not takes_several(name):
        return one(str(value))
    items = tuple(
        one(str(item)) for item in (value if isinstance(value, list | tuple) else [value])
    )
    return items[0] if name == "text_column" and len(items) == 1 else items


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str] = OPTIONS) -> None:
    for name in names:
        default, about = OPTIONS[name].default, OPTIONS[name].metadata["about"]
        how: dict[str, Any] = {"type": OPTIONS[name].metadata["parse"]}
        if isinstance(default, bool):
            how = {"action": argparse.BooleanOptionalAction}
        elif takes_several(name):
            how |= {"nargs": "+", "action": "extend", "metavar": "NAME"}
        if about:
            about += f" (default: {default})" if default else ""
            parser.add_argument(flag(name), default=argparse.SUPPRESS, help=about, **how)


def from_values(given: Mapping[str, Any], required: Iterable[str] = ("model", "data")) -> Config:
    """Checks values that come from a record as strictly as those from the command line."""
    checked: dict[str, Any] = {}
    for name in OPTIONS:
        try:
            if given.get(name) is not None:
                checked[name] = parse(name, given[name])
        except argparse.ArgumentTypeError as error:
            raise BadInput(f"{flag(name)}: {error}") from None
    for name in required:
        if not checked.get(name):
            raise BadInput(f"{flag(name)} is missing. Give it, or repeat a run with --from-record.")
    _check_together(config := Config(**checked))
    return config


def fixed_options() -> list[str]:
    return [name for name, option in OPTIONS.items() if option.metadata["fixed"]]


def _check_together(config: Config) -> None:
    adapting = (name for name in OPTIONS if name.startswith("lora_"))
    for name in () if config.lora_rank else adapting:
        if getattr(config, name) != OPTIONS[name].default:
            raise BadInput(f"{flag(name)} does nothing without --lora-rank. Give that too.")
    if not 0 < len(config.text_columns) <= (2 if config.task == "classification" else 1):
        raise BadInput("--text-column names one column, or two for --task classification.")
    if config.packing and not config.is_causal:
        raise BadInput("--packing is for --task sft and causal-lm. Leave it out.")
    if config.chat_template and config.task != "sft":
        raise BadInput("--chat-template is for --task sft. Give that, or leave it out.")
