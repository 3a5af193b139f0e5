"""Automatic mixed precision."""

import math

import torch

from .. import NotRun, Trial, recipe
from ..models import wide
from ..suite.operators import Operators
from ..suite.parity import check_replicas, compare, reference, train, trainer_for
from ..training.precision import PRECISIONS
from ..training.trainer import Trainer


@recipe()
def amp(trial: Trial) -> str:
    """bf16 and fp16 match fp32, matmuls really use them, and training survives an overflow."""
    world, workload = trial.world, trial.sized(cpu=wide.SMALL, gpu=wide.LARGE)
    findings, skip_reasons = [], []
    for name in ("bf16", "fp16"):
        if skip_reason := PRECISIONS[name].skip_reason(world.device):
            trial.record(f"{name} not run", skip_reason)
            skip_reasons.append(skip_reason)
            continue
        trainer = trainer_for(workload, world, "ddp", name)
        run = train(trainer, workload, world.size)
        check_replicas(trial, trainer)
        findings.append(compare(trial, run, reference(workload, world), name, label=name))
        _check_products(trial, trainer, workload)
        if name == "fp16":
            findings.append(_check_overflow(trial, trainer, workload))
    if not findings:
        raise NotRun("; ".join(skip_reasons))
    return "; ".join(findings + skip_reasons)


def _check_products(trial: Trial, trainer: Trainer, workload: wide.Wide) -> None:
    operators, precision = Operators(), trainer.precision
    with operators:
        train(trainer, workload, trial.world.size, steps=1)
    types = ", ".join(sorted(map(str, operators.product_types())))
    trial.record(f"{precision.name} product type", types)
    trial.require(
        operators.product_types() == {precision.dtype},
        f"under {precision.name} autocast, matrix products ran in {types or 'nothing'}. "
        "Autocast has no effect: look for a package that patches or disables it.",
    )


def _check_overflow(trial: Trial, trainer: Trainer, workload: wide.Wide) -> str:
    scaler, ranks = trainer.strategy.scaler, trial.world.size
    before, scale = _weights(trainer), scaler.get_scale()
    batch = workload.batch(0, ranks)
    batch["features"][-1] *= 1e6  # Overflows fp16, on the last rank only.
    overflow = trainer.step(batch)
    advice = "The gradient scaler does not work: look for a package that patches it."
    trial.require(
        not math.isfinite(overflow.gradient_norm),
        f"inputs of 1e6 gave a gradient norm of {overflow.gradient_norm:.3g}, not an overflow.",
    )
    trial.require(
        torch.equal(before, _weights(trainer)), f"an overflow changed the weights. {advice}"
    )
    trial.record("scale before overflow", scale)
    trial.record("scale after overflow", scaler.get_scale())
    trial.require(
        scaler.get_scale() < scale, f"the scale stayed at {scale:g} after an overflow. {advice}"
    )
    losses = train(trainer, workload, ranks, steps=2).losses
    trial.require(
        all(map(math.isfinite, losses)) and not torch.equal(before, _weights(trainer)),
        f"training did not go on after an overflow: the losses were {losses}. {advice}",
    )
    return "an overflow was skipped"


def _weights(trainer: Trainer) -> torch.Tensor:
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
