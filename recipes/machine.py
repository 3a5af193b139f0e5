"""Detects hardware and software. torch is queried in a subprocess, because it may be broken."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .errors import Failed

PROBE_SECONDS = 300
LIBRARIES = (
    "accelerate", "apex", "datasets", "deepspeed", "fairscale", "flash_attn", "numpy",
    "safetensors", "transformer_engine", "transformers", "triton",
)  # fmt: skip


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    memory_mib: int


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    torch_versions: dict[str, str] = field(default_factory=dict)

    def hardware(self) -> dict[str, object]:
        return {
            "arch": platform.machine(),
            "cpu": _search("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine(),
            "cores": cores(),
            "nodes": 1,
            "driver": driver_version(),
            "gpus": [vars(gpu) for gpu in self.gpus],
        }

    def versions(self) -> dict[str, str]:
        libraries = {name: version for name in LIBRARIES if (version := _version(name))}
        return {"python": platform.python_version(), **self.torch_versions, **libraries}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def driver_version() -> str | None:
    return _search("/proc/driver/nvidia/version", r"\s(\d{3,}\.\d+(?:\.\d+)?)\s")


def installed(library: str) -> bool:
    """Metadata counts too: a library whose files are gone is broken, not absent."""
    return _version(library) is not None or importlib.util.find_spec(library) is not None


def probe() -> Machine:
    try:
        answer = subprocess.run(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parent.parent,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"torch did not start within {PROBE_SECONDS} s. Check the driver.") from None
    found = re.search(r"^machine: (.*)$", answer.stdout, re.MULTILINE)
    if found is None:
        cause = answer.stderr.strip().rpartition("\n")[2] or f"exit status {answer.returncode}"
        raise Failed(f"torch does not start: {cause}. Try `python -c 'import torch'`.")
    gpus, versions = json.loads(found[1])
    return Machine(tuple(Gpu(**gpu) for gpu in gpus), versions)


def ask_torch() -> Machine:
    import torch

    versions = {"torch": str(torch.__version__)}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
        # Ignore a broken library here: its own recipe reports it, with the cause.
        with suppress(Exception):
            if packed := torch.backends.cudnn.version():
                versions["cudnn"] = cudnn_version(packed)
        with suppress(Exception):
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = map(torch.cuda.get_device_properties, range(count))
    gpus = (Gpu(one.name, f"{one.major}.{one.minor}", one.total_memory >> 20) for one in devices)
    return Machine(tuple(gpus), versions)


def cudnn_version(packed: int) -> str:
    """torch gives 9.24.0 as 92400, and 8.9.7 as 8907."""
    major, rest = divmod(packed, 10000 if packed >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _search(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return found[1]
    return None


if __name__ == "__main__":
    machine = ask_torch()
    print("\nmachine:", json.dumps([[vars(gpu) for gpu in machine.gpus], machine.torch_versions]))
