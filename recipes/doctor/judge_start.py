"""Checks that every way of starting gives the same job, and that SIGTERM reaches it."""

import re

from .facts import RUNNING_JOB, Facts, Process
from .finding import Finding, Observation, not_run

# Every virtual environment has its own, and no job needs them.
INSTALLERS = ("pip", "setuptools", "wheel", "uv")
PASSES_NOTHING_ON = re.compile(r"python[\d.]*|sleep|tail")
CALLS_THE_DOCTOR = re.compile(r"(?m)^[^#\n]*recipes +doctor")


def same_python(facts: Facts) -> Finding:
    for broken in (each for each in facts.pythons if each.error):
        seen = Observation(f"{broken.start} does not start: {broken.executable}: {broken.error}")
        cause = "The Python that it names is gone, as when a virtual environment was moved."
        return seen.failed("image", cause, "Install it again with the image's own Python.")
    for other in facts.pythons[1:]:
        python = facts.pythons[0]
        own = {*python.packages} - {*other.packages} or {*other.packages} - {*python.packages}
        if not (differing := sorted(each for each in own if each.split("-")[0] not in INSTALLERS)):
            continue
        seen = Observation(
            f"{python.start} is {python.executable}, and {other.start} runs {other.executable}; "
            f"only one of them has {', '.join(differing[:4])}",
            {"differing": len(differing)},
        )
        if other.start == RUNNING_JOB:
            return seen.warning(
                "image",
                "The entrypoint or the job's command changed PATH. `docker exec`, pyxis and a "
                "pod's `command` skip the entrypoint.",
                "Set PATH in an `env` step instead.",
            )
        return seen.failed(
            "image",
            "A launcher's workers run the Python that installed it, not the first on PATH.",
            "Keep one Python in the image, or start with `python -m torch.distributed.run`.",
        )
    starts = ", ".join(each.start for each in facts.pythons)
    message = f"these see the same packages: {starts}" if facts.pythons[1:] else "there is only one"
    return Observation(message).passed()


def sigterm(facts: Facts) -> Finding:
    if facts.above_the_job is None:
        return not_run("no job runs under a container's PID 1 here")
    for process in facts.above_the_job:
        if process.shell == "interactive" or CALLS_THE_DOCTOR.search(process.script or ""):
            return not_run(f"{process.name} started the doctor, and may start a job another way")
        if not _passes_it_on(process):
            return _swallowed(process)
    chain = " > ".join(each.name for each in facts.above_the_job)
    message = f"{chain} will pass SIGTERM on" if chain else "the job is PID 1, so its handler runs"
    return Observation(message).passed()


def _passes_it_on(process: Process) -> bool:
    """An init such as tini waits for signals without a handler, so most programs are trusted."""
    if process.shell:
        return process.catches_sigterm and "kill" in (process.script or "kill")
    return process.catches_sigterm or not PASSES_NOTHING_ON.fullmatch(process.name)


def _swallowed(process: Process) -> Finding:
    seen = Observation(
        f"PID {process.pid}, {process.name}, waits for the job and will not pass SIGTERM on",
        {"pid": process.pid},
    )
    cause = "A job that is stopped or preempted gets no warning, and is killed before it can save."
    if not process.shell:
        fix = "Make the job the container's main process, or have its parent pass SIGTERM on."
        return seen.warning("image", cause, fix)
    fix = 'Start the job with `exec`, as in `exec "$@"`. --init does not help.'
    return seen.failed("image" if process.shell == "file" else "launch", cause, fix)
