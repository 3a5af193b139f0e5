"""apex's fused kernels, which break when torch is replaced under them."""

import torch
import torch.nn.functional as F

from .. import Trial, recipe
from ..models.wide import LARGE, SMALL
from ..suite import tolerances
from ..suite.oracle import check_against_float64
from ..suite.parity import compare, reference, train, trainer_for


@recipe(gpus=1, libraries=["apex"])
def apex(trial: Trial) -> str:
    """apex's fused layer norm and fused Adam agree with plain torch."""
    from apex.normalization import FusedLayerNorm
    from apex.optimizers import FusedAdam

    world, workload = trial.world.alone(), trial.sized(cpu=SMALL, gpu=LARGE)
    hidden_size = workload.hidden
    norm = FusedLayerNorm(hidden_size).to(world.device)
    error = check_against_float64(
        trial,
        "layer norm",
        lambda x, weight, bias: torch.func.functional_call(
            norm, {"weight": weight, "bias": bias}, x
        ),
        lambda x, weight, bias: F.layer_norm(x, (hidden_size,), weight, bias),
        [
            torch.randn(shape, device=world.device)
            for shape in ((256, hidden_size), (hidden_size,), (hidden_size,))
        ],
        tolerances.OPERATION["fp32"],
        "Build apex for this torch.",
    )
    expected, trainer = reference(workload, world), trainer_for(workload, world)
    strategy = trainer.strategy
    strategy.optimizer = FusedAdam(strategy.module.parameters(), **strategy.adamw_options())
    summary = compare(trial, train(trainer, workload, 1), expected)
    return f"layer norm within {error:.0e} of float64; FusedAdam's {summary}"
