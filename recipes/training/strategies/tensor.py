"""Tensor parallelism: ranks work on the same rows, each with a part of every large layer."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ...errors import NotRun
from ...models.base import Model
from .base import Strategy
from .sharded import Fsdp2, copies_of, grid, replicas

STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


class Tensor(Strategy):
    def parallelise(self) -> nn.Module:
        self.data_rank, self.data_ranks = 0, 1
        _split(self.model, init_device_mesh(self.world.device.type, (self.world.size,)))
        return super().parallelise()

    def adamw_kernel(self) -> dict[str, Any]:
        # Fused updates cannot mix split tensors with whole ones.
        return {"foreach": False}

    def copies(self, parameter: torch.Tensor) -> int:
        return copies_of(parameter, self.world.size)


class FsdpTensor(Fsdp2, Tensor):
    """Tensor parallelism within a group of ranks, and FSDP across the groups."""

    def mesh(self) -> Any:
        mesh = grid(self.world, replicas(self.world), ("data", "tensor"))
        self.data_rank, self.data_ranks = mesh["data"].get_local_rank(), mesh["data"].size()
        _split(self.model, mesh["tensor"])
        return mesh["data"]


def _split(model: Model, mesh: Any) -> None:
    plan = model.tensor_plan()
    if not plan:
        raise NotRun("this model has no plan of column and row splits for tensor parallelism")
    if model.heads % mesh.size():
        raise NotRun(f"{model.heads} attention heads do not divide among {mesh.size()} ranks")
    for name, how in plan.items():
        model.materialise(model.get_submodule(name))
        parallelize_module(model, mesh, {name: STYLES[how]()})
