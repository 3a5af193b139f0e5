"""A folder that `recipes prepare` made, and that runs read without changing it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....errors import BadInput
from ..config import SHAPING, Config, flag
from . import store
from .prepare import open_store, source_of

_OF_THE_TOKENIZER = {"vocabulary": "tokenizer", "frame": "tokenizer", "template": "chat template"}


def among(names: Sequence[str]) -> Path | None:
    found = [path for path in map(Path, names) if store.read_about(path, store.PLAN)]
    if found and len(names) > 1:
        raise BadInput(
            f"{found[0]} is prepared, so it must stand alone. Prepare all files together."
        )
    return found[0] if found else None


def open_for(folder: Path, config: Config, tokenizer: Any) -> store.TokenStore:
    if not (about := store.read_about(folder)):
        raise BadInput(f"{folder} is not finished. Run the same `recipes prepare` again.")
    if about["version"] != store.FORMAT["version"]:
        raise BadInput(f"{folder} is in another format. Prepare the data again with this image.")
    then, now = about["source"], source_of(config, tokenizer)
    fix = "Give the same, or prepare the data again."
    for name in SHAPING:
        # A stream can be cut into rows of any length.
        if then[name] != now[name] and not (name == "sequence_length" and config.is_one_stream):
            raise BadInput(
                f"{folder} was prepared with {flag(name)} {then[name]}, not {now[name]}. {fix}"
            )
    for name, what in _OF_THE_TOKENIZER.items():
        if then[name] != now[name]:
            raise BadInput(f"{folder} was prepared with another {what}. {fix}")
    return open_store(folder, config)
