"""Each precision by itself on one device: its error against fp32, and its speed."""

import torch

from .. import Trial, recipe
from ..models.transformer import LARGE, SMALL
from ..suite import tolerances
from ..suite.measure import tensor_error
from ..suite.parity import Run, compare, reference, train, trainer_for
from ..training.precision import allow_tf32


@recipe(gpus=1, capability=8.0)
def tf32(trial: Trial) -> str:
    """TF32 tracks fp32, and is really in use; its speed-up."""
    left, right = torch.randn(2, 1024, 1024, device=trial.world.device)
    allow_tf32(True)
    error = tensor_error(left @ right, left.double() @ right.double())
    trial.within("product", error, tolerances.OPERATION["tf32"], "cuBLAS is broken.")
    trial.require(
        error > tolerances.OPERATION["fp32"].limit,
        f"a product with TF32 allowed is as exact as fp32 (off by {error:.1e}), so TF32 is not in "
        "use. Unset NVIDIA_TF32_OVERRIDE.",
    )
    return _check(trial, "tf32", _train(trial, "tf32"))


@recipe(capability=8.0)
def bf16(trial: Trial) -> str:
    """bf16 tracks fp32; its speed-up."""
    return _check(trial, "bf16", _train(trial, "bf16"))


@recipe()
def fp16(trial: Trial) -> str:
    """fp16 with a gradient scaler tracks fp32; its speed-up."""
    return _check(trial, "fp16", _train(trial, "fp16"))


@recipe(gpus=1, capability=8.9, libraries=["transformer_engine"])
def fp8(trial: Trial) -> str:
    """FP8 through Transformer Engine tracks fp32, and is really in use; its speed-up."""
    run = _train(trial, "fp8")
    _check_in_use(trial)
    return _check(trial, "fp8", run)


def _train(trial: Trial, precision: str) -> Run:
    workload = trial.sized(cpu=SMALL, gpu=LARGE)
    return train(trainer_for(workload, trial.world.alone(), precision=precision), workload, 1)


def _check_in_use(trial: Trial) -> None:
    """Proves that FP8 is on: the same block must give a different output without it."""
    workload, device = trial.sized(cpu=SMALL, gpu=LARGE), trial.world.device
    trainer = trainer_for(workload, trial.world.alone(), precision="fp8")
    block = trainer.model.blocks()[0]
    x = torch.randn(1, workload.length, workload.width, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        without = block(x)
    with trainer.precision.forward(device):
        trial.require(
            not torch.equal(block(x), without),
            "a block gives the very same result with FP8 as in bf16, so FP8 is not in use. "
            "Check that Transformer Engine was built for this GPU.",
        )


def _check(trial: Trial, precision: str, run: Run) -> str:
    expected = reference(trial.sized(cpu=SMALL, gpu=LARGE), trial.world.alone())
    summary = compare(trial, run, expected, precision)
    speed_up = expected.seconds_per_step / run.seconds_per_step
    trial.record("speed up", speed_up)
    usual = tolerances.TENSOR_CORE_SPEED_UP.limit
    slow = f", where {usual:g} or more is usual" if trial.world.on_gpu and speed_up < usual else ""
    return f"{summary}, {speed_up:.1f} times the speed of fp32{slow}"
