"""Every tolerance that the built-in recipes use, with its reason.

Errors are relative: the largest difference from the reference, divided by the reference's size.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    limit: float
    reason: str


@dataclass(frozen=True)
class Curves:
    loss: Tolerance
    gradient_norm: Tolerance


TRAINING = {
    "fp32": Curves(
        Tolerance(2e-4, "only the order of sums differs; unsynchronised gradients give over 1e-2"),
        Tolerance(2e-3, "Adam hides a wrong gradient scale from the loss; the norm is off by 0.3+"),
    ),
    "tf32": Curves(
        Tolerance(5e-3, "products keep 10 bits of mantissa (1e-3), and the steps compound it"),
        Tolerance(3e-2, "the backward pass rounds every product again"),
    ),
    "fp16": Curves(
        Tolerance(5e-3, "10 bits of mantissa (1e-3), and the steps compound it"),
        Tolerance(3e-2, "the backward pass rounds again; a scale left in the norm gives over 100"),
    ),
    "bf16": Curves(
        Tolerance(2e-2, "7 bits of mantissa (8e-3), and the steps compound it"),
        Tolerance(1e-1, "the backward pass rounds every product again"),
    ),
    "fp8": Curves(
        Tolerance(1e-1, "3 bits of mantissa (1e-1), which long sums average down"),
        Tolerance(3e-1, "gradients keep 2 bits, and their scale lags a step behind"),
    ),
}

# A fraction of a rank's expected part of the state.
SHARE = Tolerance(0.15, "shards are padded; without sharding a rank is over by 1 or more")
# A fraction of the whole state.
WHOLE_TENSORS = Tolerance(0.13, "ZeRO cannot split the largest tensor, which is 1/8 of the state")

# A fraction of the loss of random guessing.
LEARNED = Tolerance(0.5, "a model that ignores its input cannot beat random guessing")
# The fraction by which the loss must fall.
PROGRESS = Tolerance(0.04, "the loss usually falls by 0.12; batch noise alone gives 0.02")

# A fraction of the learning rate, which is about how far Adam moves a weight in a step.
REPLICAS = Tolerance(0.01, "all ranks apply one gradient; with their own they part by 1 a step")

RESUMED = Tolerance(1e-5, "GPU kernels add in any order; lost optimizer state gives over 1e-3")

# One operation, against float64 on the same rounded inputs.
OPERATION = {
    "fp32": Tolerance(5e-5, "24 bits, over thousands of terms; TF32 in its place gives 3e-4"),
    "tf32": Tolerance(2e-3, "inputs are cut to 10 bits of mantissa"),
    "fp16": Tolerance(4e-3, "the result and some partial sums keep 10 bits of mantissa"),
    "bf16": Tolerance(2e-2, "the result and some partial sums keep 7 bits of mantissa"),
}

CONVOLUTION = Tolerance(1e-3, "autotuning may choose Winograd or FFT, which round more than a sum")

TENSOR_CORE_SPEED_UP = Tolerance(2.0, "2 to 3 is usual. Clocks vary, so less is only reported")

OVERLAP = Tolerance(0.1, "serialised streams give 0, and fully overlapped ones nearly 1")
