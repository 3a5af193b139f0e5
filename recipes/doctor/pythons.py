"""Finds out which Python each way of starting a job ends up in, without starting one."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from .facts import RUNNING_JOB, Python

ON_START = Path(__file__).with_name("on_start")
LAUNCHERS = ("torchrun", "deepspeed", "accelerate")


def find(job_path: str | None, seconds: float) -> tuple[Python, ...]:
    """`python` comes first. `job_path` is the PATH of the job that is running."""
    name = "python" if shutil.which("python") else "python3"
    programs = {each: shutil.which(each) for each in (name, *LAUNCHERS)}
    if workers := os.getenv("PYTHON_EXEC"):  # torchrun starts its workers with it
        programs["torchrun"] = shutil.which(workers) or workers
    if job_path and (of_the_job := shutil.which(name, path=job_path)) != programs[name]:
        programs[RUNNING_JOB] = of_the_job
    asked = (_ask(start, program, seconds) for start, program in programs.items() if program)
    return tuple(filter(None, asked)) if programs[name] else ()


def _ask(start: str, program: str, seconds: float) -> Python | None:
    """None if it does not answer, as when it is a Python that ignores PYTHONPATH."""
    env = os.environ | {"PYTHONPATH": str(ON_START), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [program, "-c", ""]
    with suppress(subprocess.TimeoutExpired, ValueError, TypeError):
        try:
            done = subprocess.run(
                command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
            )
        except OSError as error:
            return Python(start, program, error=error.strerror)
        if done.returncode in (126, 127):  # `env` or a shell did not find the interpreter
            return Python(start, program, error=done.stderr.decode(errors="replace").strip())
        return Python(start, **json.loads(done.stdout.strip().rpartition(b"\n")[2]))
    return None
