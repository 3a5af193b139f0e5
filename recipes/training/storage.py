"""Saves and loads nested tensors as a distributed checkpoint, for any number of ranks."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from ..errors import Failed
from ..ranks.world import World


def save(state: dict[str, Any], folder: Path, world: World) -> None:
    _call("save", state, world, storage_writer=FileSystemWriter(folder))


def load(state: dict[str, Any], folder: Path, world: World) -> None:
    """Fills the tensors of `state` in place."""
    _call("load", state, world, storage_reader=FileSystemReader(folder))


def _call(verb: str, state: dict[str, Any], world: World, **place: object) -> None:
    function = getattr(dcp, verb)
    if "no_dist" not in inspect.signature(function).parameters:
        function = getattr(dcp, f"{verb}_state_dict")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns when used in a single process.
            function(state, no_dist=world.size == 1, **place)
    except CheckpointException as error:  # A BaseException with a very long message.
        cause, _ = next(iter(error.failures.values()))
        raise Failed(f"cannot {verb} a checkpoint: {type(cause).__name__}: {cause}") from None
