"""Parallelism strategies: a file for each technique, imported only when it is used."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .base import Strategy


class Entry(NamedTuple):
    location: str
    one_process: bool = False
    min_ranks: int = 1
    library: str | None = None
    fp8: bool = True


STRATEGIES = {
    "single": Entry("base.Strategy", one_process=True),
    "data-parallel": Entry("replicated.DataParallel", one_process=True, fp8=False),
    "ddp": Entry("replicated.Ddp"),
    "zero": Entry("replicated.Zero"),
    "fairscale": Entry("replicated.Fairscale", library="fairscale"),
    "deepspeed1": Entry("deepspeed.Stage1", library="deepspeed"),
    "deepspeed2": Entry("deepspeed.Stage2", library="deepspeed"),
    "deepspeed3": Entry("deepspeed.Stage3", library="deepspeed"),
    "fsdp": Entry("sharded.newest"),
    "fsdp1": Entry("sharded.Fsdp1"),
    "fsdp2": Entry("sharded.Fsdp2"),
    "hybrid": Entry("sharded.newest_hybrid", min_ranks=4),
    "tensor": Entry("tensor.Tensor", min_ranks=2, fp8=False),
    "fsdp-tensor": Entry("tensor.FsdpTensor", min_ranks=4, fp8=False),
    "pipeline": Entry("pipeline.Pipeline", min_ranks=2),
    "expert": Entry("expert.Expert", min_ranks=2),
}


def find(name: str) -> "Callable[..., Strategy]":
    module, _, attribute = STRATEGIES[name].location.partition(".")
    source = importlib.import_module(f".{module}", __name__)
    strategy: Callable[..., Strategy] = getattr(source, attribute)
    return strategy
