"""Parallelism that divides the model's own computation."""

from dataclasses import replace

from .. import Trial, recipe
from ..models.transformer import LARGE, SMALL
from ..suite.parity import check_parity, compare, reference, train, trainer_for
from ..training.strategies.expert import SpreadExperts

BUSY_RANKS = 8
"""The text has few words, so among more ranks than this some may rightly get no token."""


@recipe(ranks=2)
def tensor_parallel(trial: Trial) -> str:
    """Attention and feed-forward layers, split over ranks, match one process."""
    return check_parity(trial, trial.sized(cpu=SMALL, gpu=LARGE), "tensor", divided=True)


@recipe(ranks=4)
def fsdp_tensor_parallel(trial: Trial) -> str:
    """Tensor parallelism within groups of ranks, with FSDP across them, matches one process."""
    return check_parity(trial, trial.sized(cpu=SMALL, gpu=LARGE), "fsdp-tensor", divided=True)


@recipe(ranks=2)
def pipeline_parallel(trial: Trial) -> str:
    """A pipeline with the one-forward-one-backward schedule matches one process."""
    size = trial.sized(cpu=SMALL, gpu=LARGE)
    workload = replace(size, layers=max(size.layers, trial.world.size))
    return check_parity(trial, workload, "pipeline", divided=True)


@recipe(ranks=2)
def expert_parallel(trial: Trial) -> str:
    """A mixture of experts, spread over ranks, matches one process; tokens cross ranks."""
    world = trial.world
    workload = replace(trial.sized(cpu=SMALL, gpu=LARGE), layers=2, experts=2 * world.size)
    expected = reference(workload, world)
    trainer = trainer_for(workload, world, "expert", accumulation=2)
    summary = compare(trial, train(trainer, workload, world.size), expected)
    layers = [part for part in trainer.model.modules() if isinstance(part, SpreadExperts)]
    crossed = world.gather(sum(layer.tokens_from_others for layer in layers))
    served = world.gather(sum(layer.tokens_served for layer in layers))
    trial.record("tokens crossed", sum(crossed))
    trial.require(
        sum(map(bool, crossed)) >= min(world.size, BUSY_RANKS),
        f"the ranks' experts got {crossed} tokens from other ranks, so all_to_all is untested. "
        "The experts are not spread, or the router does not work.",
    )
    return f"{summary}, {sum(crossed) / sum(served):.0%} of tokens crossed ranks"
