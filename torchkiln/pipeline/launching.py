"""Starts a user's command in a verified image, with the launchers that certification uses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import terminal
from torchkiln.certify.gpu_stack import stack_of_release
from torchkiln.engine import Engine
from torchkiln.errors import BadInput, Failed
from torchkiln.launch.docker import DockerLauncher
from torchkiln.launch.gpus import usable_gpus
from torchkiln.launch.job import Job, Launcher, Mount, OnLine
from torchkiln.pipeline.launchers import cluster_for, docker_setup
from torchkiln.pipeline.locating import is_in_a_folder
from torchkiln.pipeline.run import Run
from torchkiln.publish.verify import Verified


@dataclass(frozen=True)
class Request:
    """What the user asked for. What is None follows from the image and the launcher."""

    on: str
    command: Sequence[str]
    seconds: int
    nodes: int
    gpus_per_node: int | None
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    workdir: str | None
    user: str | None
    name: str


def launcher_for(run: Run, on: str) -> Launcher:
    if on == "docker":
        return DockerLauncher(run.site.engine, docker_setup(run))
    return cluster_for(run, on)


def check_request(run: Run, ref: str, request: Request, *, detach: bool) -> None:
    """What can be refused before the registry is asked."""
    if is_in_a_folder(ref):
        raise BadInput(
            f"{ref[:200]} is in a folder, and a job pulls its image from a registry.",
            "Copy it to one with `invoke mirror --from FOLDER --to REGISTRY`, and launch that.",
        )
    if request.on != "docker":
        cluster_for(run, request.on)
    elif detach:
        raise BadInput("--detach needs a cluster.", "Pass --on slurm or --on kubernetes.")
    if request.user and request.on == "slurm":
        raise BadInput("Slurm runs a job as whoever submits it.", "Leave --user out.")


def job_for(run: Run, request: Request, verified: Verified) -> Job:
    config, level = verified.image.config, verified.certificate.level
    gpus = request.gpus_per_node
    has_cuda = "cuda" in stack_of_release(verified.certificate, config)
    if gpus is None and level == "cpu" and not has_cuda:
        gpus = 0
    elif gpus is None:
        gpus = _share_of_gpus(run, request.nodes) if request.on == "docker" else 1
    if gpus and level == "cpu":
        terminal.warn("This image is certified on CPUs only. `--level gpu` would refuse it.")
    # What it writes to a mount should belong to whoever started it.
    usual_user = f"{os.getuid()}:{os.getgid()}" if request.on == "docker" else ""
    return Job(
        str(verified.reference),
        request.command,
        request.seconds,
        entrypoint=config.vendor_entrypoint,
        user=request.user or usual_user,
        read_only=False,
        nodes=request.nodes,
        gpus_per_node=gpus,
        env={"PYTHONUNBUFFERED": "1", **request.env},  # or a script's prints would come late
        mounts=request.mounts,
        workdir=request.workdir or config.runtime.get("WorkingDir", ""),
        online=True,
        name=request.name,
    )


def describe(run: Run, on: str, job: Job) -> str:
    if on != "docker":
        return cluster_for(run, on).describe(job)
    engine = run.engine_if_any
    return docker_setup(run).describe(job, engine if isinstance(engine, Engine) else None)


def submit(run: Run, on: str, job: Job) -> tuple[str, str]:
    return cluster_for(run, on).submit(job)


def run_to_its_end(
    run: Run, on: str, job: Job, verified: Verified, log: Path | None, on_line: OnLine
) -> None:
    launcher = launcher_for(run, on)
    if on == "docker" and not run.site.engine.config(job.image):
        with terminal.progress(f"Pulling {job.image}") as report:
            run.site.engine.pull(verified.reference, verified.image.config.platform, report)
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
    outcome = launcher.run(job, log=log, on_line=on_line)
    if not outcome.succeeded:
        fix = "Give it longer with --time." if outcome.timed_out else ""
        raise Failed(outcome.cause, fix, detail=outcome.others)


def _share_of_gpus(run: Run, nodes: int) -> int:
    """With fewer GPUs than nodes the launcher refuses; the job must not fall back to CPUs."""
    count = len(usable_gpus(run.settings.gpus))
    if not count and run.settings.gpus != "none":
        terminal.warn("The image has CUDA, but this machine shows no GPU. The job gets none.")
    return count and max(count // nodes, 1)
