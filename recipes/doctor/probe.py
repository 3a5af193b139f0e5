"""Runs as a child of the doctor, because what it loads may crash or hang.

It prints each answer as soon as it has it. Arguments: `torch` or `libraries`, and a time limit.
"""

import ctypes
import faulthandler
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MARK = "doctor-answer: "


def ask_torch() -> None:
    import torch

    _answer(version=str(torch.__version__), file=torch.__file__, cuda=torch.version.cuda)
    if torch.version.cuda:
        # get_arch_list() is empty wherever CUDA does not start.
        _answer(architectures=(torch._C._cuda_getArchFlags() or "").split())
        try:
            torch.cuda.init()
            _answer(gpus=_try_gpus(torch))
        except Exception as error:
            _answer(cuda_error=_first_line(error))
    torch.ones(2).sum().numpy()


def _try_gpus(torch: Any) -> list[dict[str, object]]:
    errors: dict[str, str | None] = {}
    gpus = []
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        if gpu.name not in errors:
            try:
                torch.ones(2, device=f"cuda:{number}").sum().item()
                errors[gpu.name] = None
            except RuntimeError as error:
                errors[gpu.name] = _first_line(error)
        capability = [gpu.major, gpu.minor]
        gpus.append({"name": gpu.name, "capability": capability, "error": errors[gpu.name]})
    return gpus


def ask_libraries() -> None:
    driver = _load("driver", ["libcuda.so.1"])
    if driver and hasattr(driver, "cuDriverGetVersion"):
        version = ctypes.c_int()
        if driver.cuDriverGetVersion(ctypes.byref(version)) == 0:
            _answer(cuda=[version.value // 1000, version.value % 1000 // 10])
    _load("verbs", ["libibverbs.so.1"])
    chosen = os.getenv("NCCL_NET_PLUGIN", "").split(",")
    names = [file for name in chosen if name for file in (name, f"libnccl-net-{name}.so")]
    _load("plugin", names or ["libnccl-net.so"])


def _load(key: str, names: Sequence[str]) -> ctypes.CDLL | None:
    _answer(**{key: {"error": "loading it crashed or hung"}})  # Overwritten if loading returns.
    fault = None
    for name in names:
        before = _mapped_files()
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            absent = str(error).startswith(f"{name}: cannot open shared object file")
            fault = fault if absent else str(error)
            continue
        stem = Path(name).name.partition(".so")[0]
        files = sorted(file for file in _mapped_files() - before if stem in Path(file).name)
        _answer(**{key: {"path": files[0] if files else name}})
        return library
    _answer(**{key: {"error": fault}})
    return None


def _mapped_files() -> set[str]:
    return {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _answer(**values: object) -> None:
    print(f"\n{MARK}{json.dumps(values)}", flush=True)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(sys.argv[2]), exit=True)
    {"torch": ask_torch, "libraries": ask_libraries}[sys.argv[1]]()
    os._exit(0)  # Tearing CUDA down is slow.
