"""cuDNN. Only running a convolution proves that it loads."""

import torch
import torch.nn.functional as F

from .. import Trial, recipe
from ..suite import tolerances
from ..suite.measure import seconds_per_call
from ..suite.oracle import check_against_float64


@recipe(gpus=1)
def cudnn(trial: Trial) -> str:
    """A convolution agrees with float64, forward and backward, with and without autotuning."""
    channels, side = trial.sized(cpu=(8, 16), gpu=(64, 56))
    # torch caches its choice of algorithm by shape, so each mode gets a different shape.
    modes = {"default": (False, 16), "autotuned": (True, 17)}
    return ", ".join(
        _convolve(trial, mode, autotune, (images, channels, side, side))
        for mode, (autotune, images) in modes.items()
    )


def _convolve(trial: Trial, mode: str, autotune: bool, shape: tuple[int, ...]) -> str:
    images = torch.randn(shape, device=trial.world.device)
    kernels = torch.randn(shape[1], shape[1], 3, 3, device=trial.world.device)
    trial.require(
        torch.backends.cudnn.is_acceptable(images),
        "torch does not use cuDNN. Check that libcudnn is installed, and built for this CUDA.",
    )
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, autotune
    try:
        check_against_float64(
            trial,
            f"{mode} convolution",
            F.conv2d,
            F.conv2d,
            [images, kernels],
            tolerances.CONVOLUTION,
            "Check that cuDNN is the base's own, and built for this CUDA.",
        )
        seconds = seconds_per_call(trial.world, lambda: F.conv2d(images, kernels))
    finally:
        torch.backends.cudnn.benchmark = before
    trial.record(f"{mode} images per s", len(images) / seconds)
    return f"{mode} {len(images) / seconds:,.0f} images/s"
