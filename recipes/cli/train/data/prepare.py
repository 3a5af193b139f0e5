"""Streams the user's files, once, into a store of tokens in the run's folder."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ....errors import BadInput
from ..config import Config, fixed_options
from . import store
from .labels import Labels
from .rows import read_rows
from .tokenise import TOKENISERS


def describe(files: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {"path": str(path), "bytes": path.stat().st_size, "sha256": _checksum(path)}
        for path in map(Path, files)
    ]


def prepare(
    folder: Path,
    files: list[dict[str, Any]],
    config: Config,
    tokenizer: Any,
    known_labels: Sequence[str] = (),
) -> store.TokenStore:
    paths = [file["path"] for file in files]
    source = {name: getattr(config, name) for name in (*fixed_options(), "revision")} | {
        "checksums": [file["sha256"] for file in files],
        "vocabulary": hashlib.sha256(
            ascii(sorted(tokenizer.get_vocab().items())).encode()
        ).hexdigest(),
        "labels": list(known_labels),
    }
    if not store.holds(folder, source):
        labels = Labels(known_labels)
        with tqdm(
            read_rows(paths, config), "reading", unit=" rows", disable=None, leave=False
        ) as rows:
            examples = TOKENISERS[config.task](rows, tokenizer, config.sequence_length or 0, labels)
            store.write(folder, source, examples, labels.names)
        labels.warn_of_rare_labels()
    prepared = store.TokenStore(folder)
    if len(prepared) == 0:
        raise BadInput(f"{paths[0]}:1: the text yields too few tokens to train on. Add more.")
    if len(names := prepared.about["labels"]) == 1:
        raise BadInput(f"{paths[0]}: every row has the label {names[0]!r}. Check --label-column.")
    return prepared


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
