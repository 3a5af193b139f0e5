"""Decides where each recipe runs, or why it does not. Pure, so it is tested without a GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..machine import Gpu
from .declaration import Needs, Recipe

CPU_RANKS = 2
# On CPU each of these groups may run beside the others, the longest first. Any other recipe runs
# alone, since it may measure a speed. Those that import transformers share ranks to import it once.
SIDE_BY_SIDE = (
    ("compile",),
    ("sft", "lora", "experts", "bert"),
    ("chunked-loss", "tensor-parallel", "expert-parallel", "pipeline-parallel", "fsdp1", "fsdp2"),
    ("fsdp-tensor-parallel", "hybrid"),
)
BYTES_PER_SET = 2 * 2**30


@dataclass(frozen=True)
class Placement:
    recipe: Recipe
    device: str
    ranks: int
    skip_reason: str | None = None
    nodes: int = 1

    @property
    def launch(self) -> tuple[str, int, int]:
        return self.device, self.nodes, self.ranks

    @property
    def ranks_key(self) -> tuple[tuple[str, int, int], list[tuple[str, str]]]:
        """A key that is the same for recipes that can share a set of ranks."""
        return self.launch, sorted((self.recipe.needs.env or {}).items())


@dataclass(frozen=True)
class RankSet:
    """Recipes that run in turn on the same ranks."""

    placements: Sequence[Placement]
    threads: int | None = None
    """The most threads of each rank, if the cores are shared with other sets."""


@dataclass(frozen=True)
class Round:
    sets: Sequence[RankSet]
    at_once: int = 1


def plan(
    recipes: Sequence[Recipe],
    devices: Sequence[str],
    gpus: Sequence[Gpu],
    installed: Callable[[str], bool],
    ranks: int | None = None,
    nodes: int = 1,
) -> list[Placement]:
    """Where each recipe runs, with those that can share ranks adjacent. `gpus` are one node's."""
    placements = []
    for recipe in recipes:
        needs = recipe.needs
        suitable = ["cuda"] if needs.gpus else devices
        missing = [name for name in needs.libraries if not installed(name)]
        for device in suitable[:1] if missing or recipe.fault else suitable:
            node_count = 1 if needs.one_node else nodes
            min_ranks = math.ceil(max(CPU_RANKS, needs.ranks) / node_count)
            ranks_per_node = (
                ranks // nodes if ranks else len(gpus) if device == "cuda" else min_ranks
            )
            skip_reason = _skip_reason(needs, device, ranks_per_node, node_count, devices, gpus)
            if missing and not skip_reason:
                skip_reason = f"{' and '.join(missing)} is not installed"
            count = 0 if skip_reason else ranks_per_node * node_count
            placements.append(Placement(recipe, device, count, skip_reason, node_count))
    return sorted(placements, key=lambda one: (bool(one.skip_reason), one.ranks_key))


def in_rounds(runnable: Sequence[Placement], cores: int, memory: int, nodes: int) -> list[Round]:
    """The order of running: what needs the machine to itself, and then what can share it."""
    on_cpu = [one for one in runnable if one.device == "cpu"]
    shared = [
        same_ranks
        for names in SIDE_BY_SIDE
        for same_ranks in _by_ranks([one for one in on_cpu if one.recipe.name in names])
    ]
    # A set keeps about two cores busy, and one more set fills its pauses.
    at_once = min(len(shared), cores // CPU_RANKS + 1, memory // BYTES_PER_SET)
    if at_once < 2 or nodes > 1:  # Nodes exchange each verdict, so they must keep in step.
        return [Round([RankSet(each) for each in _by_ranks(runnable)])]
    alone = [one for one in runnable if not any(one in each for each in shared)]
    sharing = [RankSet(each, max(1, cores // (at_once * each[0].ranks))) for each in shared]
    return [Round([RankSet(each) for each in _by_ranks(alone)]), Round(sharing, at_once)]


def _by_ranks(placements: Sequence[Placement]) -> list[list[Placement]]:
    return [list(same) for _, same in groupby(placements, lambda one: one.ranks_key)]


def _skip_reason(
    needs: Needs,
    device: str,
    ranks_per_node: int,
    nodes: int,
    devices: Sequence[str],
    gpus: Sequence[Gpu],
) -> str | None:
    if device == "cuda":
        wanted = max(needs.gpus, math.ceil(needs.ranks / nodes), ranks_per_node, 1)
        if len(gpus) < wanted:
            amount = "a GPU" if wanted == 1 else f"{wanted} GPUs"
            return f"needs {amount}, and torch sees {len(gpus) or 'none'}"
        if device not in devices:
            return "needs a GPU, and --device is cpu"
        oldest = min(gpus, key=lambda gpu: float(gpu.capability))
        if float(oldest.capability) < needs.capability:
            return (
                f"needs compute capability {needs.capability}, "
                f"and the {oldest.name} has {oldest.capability}"
            )
    if nodes < needs.nodes:
        return f"needs {needs.nodes} nodes, and has {nodes}"
    if ranks_per_node * nodes < needs.ranks:
        return f"needs {needs.ranks} ranks, and has {ranks_per_node * nodes}"
    return None
