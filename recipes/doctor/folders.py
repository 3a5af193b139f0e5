"""Finds the cache and temporary folders that a job's libraries use, and tries writing to each."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from .facts import Folder

# Checked only if set: by default they are inside another cache, or have no fixed location.
ONLY_IF_SET = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "CUDA_CACHE_PATH")


def scratch() -> Folder:
    return examine(os.getenv("TMPDIR") or "/tmp", "TMPDIR", holds_code=True)


def caches(user: str | None) -> tuple[Folder, ...]:
    def chosen(variable: str, parent: tuple[str, str], name: str) -> tuple[str, str]:
        """A path, and the variable that decided it."""
        value = os.getenv(variable)
        return (value, variable) if value else (str(Path(parent[0], name)), parent[1])

    home = os.path.expanduser("~"), "HOME"  # noqa: PTH111 (Path.home raises for an unknown UID)
    temporary = os.getenv("TMPDIR") or "/tmp", "TMPDIR"
    cache = chosen("XDG_CACHE_HOME", home, ".cache")
    code = [
        chosen("TORCHINDUCTOR_CACHE_DIR", temporary, f"torchinductor_{user}"),
        chosen("TRITON_CACHE_DIR", chosen("TRITON_HOME", home, ""), ".triton"),
        chosen("TORCH_EXTENSIONS_DIR", cache, "torch_extensions"),
    ]
    data = [chosen("HF_HOME", cache, "huggingface"), chosen("TORCH_HOME", cache, "torch")]
    data += [(os.environ[name], name) for name in ONLY_IF_SET if os.getenv(name)]
    return tuple(examine(*place, holds_code=place in code) for place in code + data)


def examine(path: str, variable: str, holds_code: bool = False) -> Folder:
    """If the folder does not exist yet, its nearest existing parent is examined instead."""
    wanted = Path(os.path.expanduser(path))  # noqa: PTH111
    nearest = next((one for one in (wanted, *wanted.parents) if os.access(one, os.F_OK)), wanted)
    error = None
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"x")
    except OSError as refusal:
        error = refusal.strerror
    with suppress(OSError):
        volume = os.statvfs(nearest)
        return Folder(
            path,
            variable,
            holds_code,
            error,
            read_only=bool(volume.f_flag & os.ST_RDONLY),
            noexec=bool(volume.f_flag & os.ST_NOEXEC),
            in_image=nearest.stat().st_dev == Path("/").stat().st_dev,
            filled=os.access(wanted, os.R_OK) and wanted.is_dir() and any(wanted.iterdir()),
            total_mib=volume.f_blocks * volume.f_frsize >> 20,
            free_mib=volume.f_bavail * volume.f_frsize >> 20,
        )
    return Folder(path, variable, holds_code, error)
