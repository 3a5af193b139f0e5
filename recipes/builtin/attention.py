"""Each backend of scaled_dot_product_attention, forced in turn."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F

from .. import NotRun, Trial, recipe
from ..suite import tolerances
from ..suite.operators import Operators
from ..suite.oracle import check_against_float64
from ..training.precision import PRECISIONS

# Each backend's name in torch.backends.cuda.enable_*_sdp. These switches apply to the CPU too.
SWITCHES = {"math": "math", "efficient": "mem_efficient", "flash": "flash", "cudnn": "cudnn"}
NO_KERNEL = "No available kernel|No viable backend"


@recipe()
def attention_math(trial: Trial) -> str:
    """The plain attention backend agrees with float64, forward and backward."""
    return _check(trial, "math")


@recipe(capability=8.0)
def attention_flash(trial: Trial) -> str:
    """Flash attention runs when asked for, and agrees with float64."""
    return _check(trial, "flash")


@recipe(gpus=1)
def attention_efficient(trial: Trial) -> str:
    """Memory-efficient attention runs when asked for, and agrees with float64."""
    return _check(trial, "efficient")


@recipe(gpus=1, capability=8.0)
def attention_cudnn(trial: Trial) -> str:
    """cuDNN's attention runs when asked for, and agrees with float64."""
    if not hasattr(torch.backends.cuda, "can_use_cudnn_attention"):
        raise NotRun(f"torch {torch.__version__} has no finished cuDNN attention")
    return _check(trial, "cudnn")


def causal_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ value


def _check(trial: Trial, backend: str) -> str:
    shape, precision = trial.sized(cpu=((2, 2, 64, 32), "fp32"), gpu=((2, 8, 1024, 64), "fp16"))
    dtype, device = PRECISIONS[precision].dtype, trial.world.device
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
    default = _backend_that_runs(inputs)
    trial.record("default backend", default)
    with _only(backend):
        try:
            ran = _backend_that_runs(inputs)
        except RuntimeError as error:
            if re.search(NO_KERNEL, str(error)):
                raise NotRun(
                    f"torch has no {backend} kernel for {trial.world.device_name}"
                ) from None
            raise
        trial.record("backend", ran)
        trial.require(
            ran == backend,
            f"{backend} attention was asked for, and {ran} ran. "
            "Look for a package that patches scaled_dot_product_attention.",
        )
        worst = check_against_float64(
            trial,
            "attention",
            partial(F.scaled_dot_product_attention, is_causal=True),
            causal_attention,
            inputs,
            tolerances.OPERATION[precision],
            f"Do not train with {backend} attention in this image.",
        )
    return f"{ran} ran, within {worst:.0e} of float64; the default is {default}"


def _backend_that_runs(inputs: list[torch.Tensor]) -> str:
    operators = Operators()
    with operators:
        F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], is_causal=True)
    names = " ".join(operators.names())
    return next((name for name in SWITCHES if f"dot_product_{name}_attention" in names), "math")


@contextmanager
def _only(backend: str) -> Iterator[None]:
    """Enables only this backend, like torch.nn.attention.sdpa_kernel, which older torch lacks."""
    cuda = torch.backends.cuda
    words = [word for word in SWITCHES.values() if hasattr(cuda, f"enable_{word}_sdp")]
    before = {word: getattr(cuda, f"{word}_sdp_enabled")() for word in words}
    try:
        for word in words:
            getattr(cuda, f"enable_{word}_sdp")(word == SWITCHES[backend])
        yield
    finally:
        for word, enabled in before.items():
            getattr(cuda, f"enable_{word}_sdp")(enabled)
