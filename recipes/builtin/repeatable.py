"""Training is reproducible, both from the start and from a checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from .. import Trial, recipe
from ..models.transformer import LARGE, SMALL, Language
from ..ranks.world import World
from ..suite import tolerances
from ..suite.measure import curve_error
from ..suite.parity import STEPS, train, trainer_for
from ..training import checkpoint as checkpoints


# NVLink SHARP adds up in the switch, in an order that varies from call to call on older drivers.
@recipe(env={"NCCL_NVLS_ENABLE": "0"})
def determinism(trial: Trial) -> str:
    """Two runs with deterministic algorithms and dropout end with bit-identical weights."""
    workload = replace(trial.sized(cpu=SMALL, gpu=LARGE), dropout=0.1)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (_final_bits(workload, trial.world) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    different = int((first != second).sum())
    trial.require(
        different == 0,
        f"{different} of {len(first)} weights differ between two deterministic runs. Something "
        "draws random numbers of its own, or ignores torch.use_deterministic_algorithms.",
    )
    return f"{len(first):,} weights are bit-identical after {STEPS} steps"


def _final_bits(workload: Language, world: World) -> torch.Tensor:
    trainer = trainer_for(workload, world, "ddp")
    train(trainer, workload, world.size)
    weights = [weight.detach().flatten() for weight in trainer.model.parameters()]
    return torch.cat(weights).view(torch.int32)


@recipe(seconds=300, one_node=True)
def checkpoint(trial: Trial) -> str:
    """A sharded run resumes to the same losses, also on another number of ranks."""
    world, workload = trial.world, replace(trial.sized(cpu=SMALL, gpu=LARGE), layers=2)
    trainer = trainer_for(workload, world, "fsdp")
    train(trainer, workload, world.size, STEPS // 2)
    folder = checkpoints.save(trainer, trial.folder)
    expected = train(trainer, workload, world.size, STEPS // 2).losses
    trial.record_series("reference loss", expected)

    advice = "The checkpoint does not restore the whole state: do not rely on it."
    losses = _resume(folder, workload, world, "fsdp", world.size)
    trial.record_series("loss", losses)
    trial.within("resumed loss", curve_error(losses, expected), tolerances.RESUMED, advice)
    if world.size == 1:
        return "resumed to the same losses; resharding needs more than one rank"
    error = curve_error(_resume(folder, workload, world.alone(), "single", world.size), expected)
    trial.within("resharded loss", error, tolerances.TRAINING["fp32"].loss, advice)
    return f"resumed to the same losses on {world.size} ranks and on 1"


def _resume(
    folder: Path, workload: Language, world: World, strategy: str, ranks: int
) -> list[float]:
    trainer = trainer_for(workload, world, strategy, accumulation=ranks // world.size)
    checkpoints.load(trainer, folder)
    return train(trainer, workload, ranks, STEPS // 2).losses
