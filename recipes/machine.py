"""Detects hardware and software. torch is queried in a subprocess, because it may be broken."""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path

from .errors import BadInput, Failed

PROBE_SECONDS = 300
GPUS_VARIABLE = "KILN_GPUS_PER_NODE"
"""The variable in which torchkiln's launchers say how many GPUs they gave each node."""
LIBRARIES = (
    "accelerate", "apex", "datasets", "deepspeed", "fairscale", "flash_attn", "numpy", "peft",
    "safetensors", "transformer_engine", "transformers", "triton",
)  # fmt: skip
DEVICES = Path("/dev")
_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_NAMES_A_GPU = re.compile(r"\d|GPU-|MIG-")


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    memory_mib: int


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    torch_versions: dict[str, str] = field(default_factory=dict)
    cuda_error: str = ""
    """Why there is no GPU, in the words of the driver or of torch."""

    def gpu_failure(self) -> str | None:
        """What to report if this process was given GPUs, and cannot use them."""
        if self.cuda_error and _was_given_gpus(has_cuda="cuda" in self.torch_versions):
            return (
                f'GPUs were given, and CUDA does not start: "{self.cuda_error}". Run '
                "`recipes doctor` in the same way. To do without the GPUs, pass --device cpu."
            )
        return None

    def require_gpus(self) -> None:
        if not self.gpus:
            raise BadInput(
                f'torch sees no GPU: "{self.cuda_error}". '
                "Start the container with --gpus all, or use --device cpu."
            )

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


def boot_id() -> str | None:
    return _search("/proc/sys/kernel/random/boot_id", r"(\S+)")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def memory_bytes() -> int:
    """The host's memory, or the container's limit if that is less."""
    limits = (_search(f"/sys/fs/cgroup/{name}", r"^(\d+)") for name in _MEMORY_LIMITS)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit)])


def spare_cores() -> int:
    """The cores, or the container's quota of CPU time if that is less."""
    old = (_search(f"/sys/fs/cgroup/cpu/cpu.cfs_{n}_us", r"^(\d+)") for n in ("quota", "period"))
    new = _search("/sys/fs/cgroup/cpu.max", r"^(\d+ \d+)")
    quota, period = new.split() if new else old
    return min(cores(), max(1, int(quota) // int(period))) if quota and period else cores()


def spare_memory_bytes() -> int:
    """The memory, or what other programs leave of the host's if that is less."""
    available = _search("/proc/meminfo", r"MemAvailable:\s*(\d+) kB")
    return min(memory_bytes(), int(available) * 1024) if available else memory_bytes()


def return_freed_memory() -> None:
    """Gives freed memory back to the system. glibc would keep up to most of a model."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def driver_version() -> str | None:
    return _search("/proc/driver/nvidia/version", r"\s(\d{3,}\.\d+(?:\.\d+)?)\s")


def installed(library: str) -> bool:
    """Whether a library is installed. One with metadata and no files is broken, not absent."""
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
    gpus, *rest = json.loads(found[1])
    return Machine(tuple(Gpu(*gpu) for gpu in gpus), *rest)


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
    try:
        torch.cuda.init()  # is_available() would hide the driver's error.
        devices = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    except Exception as error:
        return Machine((), versions, str(error).strip().partition("\n")[0] or repr(error))
    gpus = (Gpu(one.name, f"{one.major}.{one.minor}", one.total_memory >> 20) for one in devices)
    return Machine(tuple(gpus), versions)


def cudnn_version(packed: int) -> str:
    """cuDNN's version as text. torch gives 9.24.0 as 92400, and 8.9.7 as 8907."""
    major, rest = divmod(packed, 10000 if packed >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _was_given_gpus(has_cuda: bool) -> bool:
    """Whether a launcher gave this process GPUs, or Slurm, Docker or Kubernetes seems to have."""
    if (count := os.getenv(GPUS_VARIABLE, "")).isdecimal():
        return int(count) > 0
    if (visible := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        return has_cuda and bool(_NAMES_A_GPU.match(visible))
    # Images themselves set NVIDIA_VISIBLE_DEVICES=all, so that value shows nothing.
    named = _NAMES_A_GPU.match(os.getenv("NVIDIA_VISIBLE_DEVICES", ""))
    files = [path for path in DEVICES.glob("nvidia[0-9]*") if os.access(path, os.W_OK)]
    return has_cuda and bool(named or files)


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
    print("\nmachine:", json.dumps(astuple(ask_torch())))
