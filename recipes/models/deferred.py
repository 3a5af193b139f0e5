"""A model on the meta device, whose weights arrive a module at a time, as it is sharded."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..machine import return_freed_memory
from ..ranks.renamed import all_gather
from ..ranks.world import World
from .paging import Pager, part_size

Places = dict[nn.Parameter, list[tuple[nn.Module, str]]]


@contextmanager
def weights_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this keeps the buffers, which no checkpoint may have."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else _on_meta(weight)

    with register_module_parameter_registration_hook(to_meta):
        yield


class DeferredWeights:
    def __init__(self, network: nn.Module, world: World) -> None:
        """By itself it gives zeros, for a checkpoint to overwrite."""
        self.network, self.world = network, world
        self._parts: dict[nn.Parameter, torch.Tensor] = {}

    @classmethod
    def of(cls, build: Callable[[], nn.Module], world: World) -> "DeferredWeights":
        pager = Pager(world)
        with pager.building():
            deferred = cls(build(), world)
        for weight, places in _places_in(deferred.network).items():
            deferred._parts[meta := _on_meta(weight)] = pager.part_of(weight)
            _put(meta, places)
        return deferred

    def materialise(self, module: nn.Module) -> None:
        """It runs collectives, so every rank must call it for the same modules."""
        return_freed_memory()
        for meta in [weight for weight in module.parameters() if weight.is_meta]:
            _put(nn.Parameter(self._whole(meta), meta.requires_grad), self._places[meta])

    @cached_property
    def _places(self) -> Places:
        """Found late, since FP8 moves weights into layers of its own."""
        return _places_in(self.network)

    def _whole(self, meta: nn.Parameter) -> torch.Tensor:
        world, part = self.world, self._parts.pop(meta, None)
        if part is None:
            return torch.zeros_like(meta, device=world.device)
        padded = part.new_zeros(part_size(meta, world), device=world.device)
        padded[: len(part)] = part
        gathered = padded.new_empty(world.size * len(padded))
        all_gather(gathered.view(torch.uint8), padded.view(torch.uint8))
        return gathered[: meta.numel()].view(meta.shape).to(meta.dtype)


def _places_in(network: nn.Module) -> Places:
    """A tied weight has several."""
    places: Places = defaultdict(list)
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            places[weight].append((module, name))
    return places


def _put(weight: nn.Parameter, places: list[tuple[nn.Module, str]]) -> None:
    for module, name in places:
        module.register_parameter(name, weight)


def _on_meta(weight: nn.Parameter) -> nn.Parameter:
    empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return nn.Parameter(empty, weight.requires_grad)
