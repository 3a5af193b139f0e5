"""Mistakes that a recipe's author can make, and that no run on gloo shows."""

from unittest.mock import patch

import torch
import torch.distributed as dist
from kiln_recipes import recipe
from kiln_recipes.builtin import amp, matmul, nccl, paged_cache
from kiln_recipes.models.transformer import SMALL
from kiln_recipes.suite.parity import train, trainer_for
from kiln_recipes.training.trainer import Trainer

from ._attempts import attempt, wrapped


def arange_on(place):
    return wrapped(torch, "arange", lambda arange, *span, device=None: arange(*span, device=place))


@recipe()
def mask_on_the_cpu(trial):
    attempt(paged_cache.paged_cache, trial, arange_on("cpu"))


@recipe()
def nccl_buffer_on_the_cpu(trial):
    on_cpu = wrapped(dist, "all_reduce", lambda all_reduce, data: all_reduce(data.cpu()))
    attempt(nccl.nccl, trial, on_cpu)


@recipe()
def optimizer_counter_on_the_cpu(trial):
    def step(original, trainer, batch):
        for state in trainer.strategy.optimizer.state.values():
            state["step"] = state["step"].cpu()
        return original(trainer, batch)

    trainer = trainer_for(SMALL, trial.world, "ddp")
    attempt(
        lambda _: train(trainer, SMALL, trial.world.size), trial, wrapped(Trainer, "step", step)
    )


@recipe()
def autocast_for_the_cpu(trial):
    def start(original, self, device_type, *rest, **options):
        original(self, "cpu", *rest, **options)

    attempt(amp.amp, trial, wrapped(torch.autocast, "__init__", start))


@recipe()
def numpy_without_a_copy(trial):
    def error(actual, expected):
        return abs(actual.double().numpy() - expected.numpy()).max() / expected.abs().max()

    attempt(matmul.matmul, trial, patch.object(matmul, "tensor_error", error))


@recipe()
def every_rank_on_the_first_gpu(trial):
    first = torch.device(trial.world.device.type, 0)
    attempt(lambda _: dist.all_reduce(torch.ones(1, device=first), group=dist.new_group()), trial)


@recipe()
def mask_on_the_first_gpu(trial):
    """Only rank 1 can tell, and this one fails as any recipe does."""
    with arange_on(torch.device(trial.world.device.type, 0)):
        paged_cache.paged_cache(trial)
