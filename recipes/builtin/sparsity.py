"""2:4 sparsity: of every four weights in a row, two are zero."""

import re

import torch
import torch.nn.functional as F

from .. import NotRun, Trial, recipe
from ..suite import tolerances
from ..suite.measure import seconds_per_call, tensor_error

# torch lacks kernels for some GPUs that support 2:4 sparsity, and says so only by raising.
NO_KERNEL = "architecture mismatch|not supported on your machine|only on GPUs with compute capab"


@recipe(gpus=1, capability=8.0)
def sparsity(trial: Trial) -> str:
    """A product with 2:4 sparse weights agrees with the dense one; its speed-up."""
    world, size = trial.world, trial.sized(cpu=128, gpu=4096)
    x, weights = torch.randn(2, size, size, device=world.device).half()
    fours = weights.view(-1, 4)
    fours.scatter_(1, fours.abs().topk(2, largest=False).indices, 0)
    try:
        sparse = torch.sparse.to_sparse_semi_structured(weights)
        product = F.linear(x, sparse)
    except RuntimeError as error:
        if re.search(NO_KERNEL, str(error), re.IGNORECASE):
            raise NotRun(f"torch has no 2:4 kernel for {world.device_name}") from None
        raise
    difference = tensor_error(product, F.linear(x.double(), weights.double()))
    trial.within("sparse product", difference, tolerances.OPERATION["fp16"], "Check cuSPARSELt.")
    dense_seconds = seconds_per_call(world, lambda: F.linear(x, weights))
    speed_up = dense_seconds / seconds_per_call(world, lambda: F.linear(x, sparse))
    trial.record("speed up", speed_up)
    return f"within {difference:.0e} of float64, {speed_up:.1f} times the speed of dense"
