"""Builds a model while this rank keeps only its own part of each weight.

The model's own code makes the weights, by loading them or by drawing random numbers, so they are
those that one process would get. But a weight is whole only while that code works on it. Once the
code turns to another, this rank's part is set aside and the rest is freed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..ranks.world import World


def part_size(weight: torch.Tensor, world: World) -> int:
    return -(-weight.numel() // world.size)


@dataclass(eq=False)
class _Paged:
    whole: torch.Tensor
    """Flat. Its storage is the weight's, and is empty while the weight is paged out."""
    place: slice
    part: torch.Tensor

    def page_in(self) -> None:
        self.whole.untyped_storage().resize_(self.whole.numel() * self.whole.element_size())
        # Initialisers work value by value, so the zeros never reach this rank's part.
        self.whole.zero_()[self.place] = self.part

    def page_out(self) -> None:
        self.part.copy_(self.whole[self.place])
        self.whole.untyped_storage().resize_(0)


class Pager(TorchDispatchMode):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self._weights: dict[int, _Paged] = {}
        self._whole: set[_Paged] = set()

    @contextmanager
    def building(self) -> Iterator[None]:
        with register_module_parameter_registration_hook(self._adopt), self:
            yield
        self._keep_whole(set())

    def part_of(self, weight: torch.Tensor) -> torch.Tensor:
        if paged := self._weights.get(_storage_of(weight)):
            return paged.part
        return weight.detach().flatten()[self._place(weight)].clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor))
        used = {self._weights[key] for key in map(_storage_of, tensors) if key in self._weights}
        if used and func is not torch.ops.aten.detach.default:  # That one reads no value.
            self._keep_whole(used)
        return func(*args, **(kwargs or {}))

    def _keep_whole(self, wanted: set[_Paged]) -> None:
        for paged in self._whole - wanted:
            paged.page_out()
        for paged in wanted - self._whole:
            paged.page_in()
        self._whole = wanted

    def _adopt(self, module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if weight.is_meta or not weight.numel() or _storage_of(weight) in self._weights:
            return
        # A loaded weight is a view of its file, of which only this part is ever read.
        part, whole = self.part_of(weight), weight.new_empty(weight.numel())
        weight.data = whole.view(weight.shape)
        whole.untyped_storage().resize_(0)
        self._weights[_storage_of(whole)] = _Paged(whole, self._place(weight), part)

    def _place(self, weight: torch.Tensor) -> slice:
        size = part_size(weight, self.world)
        return slice(self.world.rank * size, (self.world.rank + 1) * size)


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
