"""Runs the probe in a subprocess, and keeps whatever it reported before it exited or crashed."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import probe
from .facts import ProbedGpu, Torch

# Added to the probe's own time limit, in case it hangs before it has set that limit.
BACKSTOP_SECONDS = 20


@dataclass(frozen=True)
class Answers:
    values: dict[str, Any]
    error: str | None
    output: str


def ask(subject: str, seconds: float) -> Answers:
    process = subprocess.Popen(
        [sys.executable, "-m", probe.__name__, subject, str(seconds)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        printed = process.communicate(timeout=seconds + BACKSTOP_SECONDS)[0]
    except subprocess.TimeoutExpired as late:
        # Do not wait for it: a process that is stuck in a driver cannot be killed.
        printed = late.output or b""
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    values: dict[str, Any] = {}
    lines = []
    for line in filter(None, printed.decode(errors="replace").splitlines()):
        if line.startswith(probe.MARK):
            values |= json.loads(line.removeprefix(probe.MARK))
        else:
            lines.append(line)
    output = "\n".join(lines[-200:])
    return Answers(values, _ending(process.poll(), output, seconds), output)


def _ending(status: int | None, output: str, seconds: float) -> str | None:
    frame = re.search(r'File "(/.+)", line (\d+) in ', output)
    place = f" at {frame[1]}:{frame[2]}" if frame else ""
    if status is None or re.search(r"^Timeout \(\d", output, re.MULTILINE):
        return f"it hung for {seconds:g} s{place}"
    if status < 0:
        return f"it was killed by {signal.Signals(-status).name}{place}"
    raised = re.findall(r"^[\w.]+(?:Error|Exception): .*", output, re.MULTILINE)
    last = raised[-1] if raised else output.rpartition("\n")[2]
    return (last[:500] or f"it exited with status {status}") if status else None


def torch_from(answers: Answers) -> Torch:
    values = answers.values
    gpus = [
        ProbedGpu(c["name"], tuple(c["capability"]), c["error"]) for c in values.get("gpus", ())
    ]
    return Torch(
        version=values.get("version"),
        file=values.get("file", ""),
        cuda=values.get("cuda"),
        architectures=tuple(values.get("architectures", ())),
        gpus=tuple(gpus),
        cuda_error=values.get("cuda_error"),
        error=answers.error or (None if values else "importing it ended the process"),
        output=answers.output,
    )
