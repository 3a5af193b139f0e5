"""Refuses a wheel that built without error, and would fail on the machines that run the image."""

import re
from pathlib import Path, PurePosixPath
from zipfile import ZipFile

from torchkiln.errors import Failed
from torchkiln.inside.build_native import MARK
from torchkiln.lock.sources import Source, SourceJob

_CHUNK, _OVERLAP = 1 << 24, 256
_NATIVE = re.compile(re.escape(MARK.encode()))
# The sections that nvcc writes, a fat binary's magic number and version, and PTX.
_GPU_CODE = re.compile(rb"\.nv_fatbin\0|__nv_relfatbin\0|\x50\xed\x55\xba\x01\0|\.target sm_\d")
_GPU_SUFFIXES = (".cubin", ".fatbin", ".ptx")
_NAMES_A_KERNEL = re.compile(rb"""\.cu["']""")
_NOT_ITS_OWN = re.compile(
    r"\..*|(.*[_-])?(tests?|testing|examples?|demos?|bench|benchmarks?|tutorials?)"
    r"|(test|bench|benchmark|example)[_-].*|samples|docs?|cmake|scripts"
    r"|_?(third[_-]?party|3rd[_-]?party|extern(als?)?|vendor(ed)?|deps|submodules|subprojects)",
    re.IGNORECASE,
)


def check_wheel(job: SourceJob, wheel: Path) -> None:
    source, allowed = job.source, job.source.options.allow
    with ZipFile(wheel) as archive:
        binaries = [name for name in archive.namelist() if _is_binary(archive, name)]
        native = (name for name in binaries if _holds(archive, name, _NATIVE))
        if "native-cpu" not in allowed and (file := next(native, None)):
            raise Failed(
                f"{source.name} compiled {file} with -march=native or -mcpu=native, so for this "
                "machine's CPU. On another it can die of `Illegal instruction`.",
                "Name a CPU level instead, such as -march=x86-64-v3: with the package's own option "
                f"under `build.env`, or with `build.patches`. {_allow(source, 'native-cpu')}",
                where=source.step.where,
            )
        if not job.cuda or "no-gpu-code" in allowed or _serves_gpus(archive, binaries):
            return
    if kernels := own_kernels(source.files()):
        raise Failed(
            f"{source.name} has CUDA sources, such as {kernels[0]}, but its wheel has no GPU code. "
            "Its build saw no GPU or no nvcc, and left them out.",
            "Switch them on with the package's own option under `build.env` or "
            "`build.config_settings`, and see that the build has nvcc and `isolation: false`. "
            f"{_allow(source, 'no-gpu-code')}",
            where=source.step.where,
        )


def own_kernels(files: list[PurePosixPath]) -> list[PurePosixPath]:
    """Without those of tests, examples and other projects."""
    return [
        file
        for file in files
        if file.suffix == ".cu"
        and not any(map(_NOT_ITS_OWN.fullmatch, [*file.parent.parts, file.stem]))
    ]


def _serves_gpus(archive: ZipFile, binaries: list[str]) -> bool:
    """Whether it has GPU code, or ships its CUDA sources to compile them on first use."""
    names = archive.namelist()
    if any(name.endswith(_GPU_SUFFIXES) for name in names):
        return True
    if any(_holds(archive, name, _GPU_CODE) for name in binaries):
        return True
    modules = (name for name in names if name.endswith(".py"))
    return any(name.endswith(".cu") for name in names) and any(
        _holds(archive, name, _NAMES_A_KERNEL) for name in modules
    )


def _is_binary(archive: ZipFile, name: str) -> bool:
    with archive.open(name) as file:
        return file.read(8).startswith((b"\x7fELF", b"!<arch>\n"))


def _holds(archive: ZipFile, name: str, pattern: re.Pattern[bytes]) -> bool:
    with archive.open(name) as file:
        end = b""
        while chunk := file.read(_CHUNK):
            if pattern.search(end + chunk):
                return True
            end = chunk[-_OVERLAP:]
    return False


def _allow(source: Source, what: str) -> str:
    return f"If you mean it, give the step that names {source.name} `build: {{allow: {what}}}`."
