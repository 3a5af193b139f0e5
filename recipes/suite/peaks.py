"""Dense bf16 peaks from NVIDIA's data sheets, in TFLOP/s. An unknown GPU has none."""

import re

# The first pattern that matches the GPU's name wins.
PEAKS = {
    r"\bA[18]00\b": 312,
    r"\bH[18]00 PCIe": 756,
    r"\bH[128]00 NVL": 835,
    r"\bH100 .*HBM3": 989,  # The SXM model's name does not include "SXM".
    r"\b(G?H200|H800)\b": 989,
    r"\bGB[23]00\b": 2500,
    r"\bB[23]00\b": 2250,
    r"\bL40S\b": 362,
}


def share_of_peak(gpu_name: str, tflops: float) -> float | None:
    if "MIG" in gpu_name:  # A MIG slice has only part of the GPU's peak.
        return None
    return next((tflops / peak for name, peak in PEAKS.items() if re.search(name, gpu_name)), None)
