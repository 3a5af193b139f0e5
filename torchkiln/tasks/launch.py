"""The `launch` task: runs a user's command in a verified image, on any launcher."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from torchkiln import flags, terminal
from torchkiln.certify.gpu_start import gpus_of, misfit, starts_after_all
from torchkiln.errors import BadInput, Failed
from torchkiln.gpu.compatibility import Finding
from torchkiln.gpu.nvidia_smi import Gpu, usable_gpus
from torchkiln.gpu.stack import stack_of_release
from torchkiln.launch import flags as job_flags
from torchkiln.launch import streams
from torchkiln.launch.job import Job
from torchkiln.launch.launcher import Launcher
from torchkiln.launch.site import owner, seconds_of
from torchkiln.releases.found import Verified
from torchkiln.run.references import require_in_a_registry
from torchkiln.run.repositories import verify_reference
from torchkiln.run.run import Run
from torchkiln.run.services import Services
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import LEVEL, REF, WITH

_MAX_RESTARTS = 1000
_MAX_CPUS = 9999
_USUAL_GRACE_SECONDS = 120
_PROMPTS = ("bash", "sh", "zsh", "python", "python3", "ipython")


@kiln_task(
    ref=REF,
    on="The launcher: docker (the default), slurm, kubernetes or trainjob.",
    nodes="How many nodes. The command runs once on each, with torchrun's PET_* variables set.",
    gpus_per_node="For a CUDA image the default is all that Docker has, or 1 on a cluster.",
    cpus="For each node. On a cluster the default suits its GPUs.",
    memory="For each node, such as 64G. On a cluster the default suits its GPUs.",
    level=LEVEL,
    key="The public key that the certificate must be signed with.",
    mount=job_flags.MOUNT_HELP,
    env=job_flags.ENV_HELP,
    secret=job_flags.SECRET_HELP,
    with_=WITH,
    set="KEY=VALUE changes a setting for this job, as in slurm.partition=debug. Repeatable.",
    workdir="Where the command starts. The default is the image's own.",
    user="UID[:GID]. The default is yours on Docker, and the image's on Kubernetes.",
    entrypoint=job_flags.ENTRYPOINT_HELP,
    time="The job's limit, such as 90m, 12h or 2d. By default only the site's limit applies.",
    grace="How much of --time is for saving, after SIGTERM. The default is 2m, or a tenth if less.",
    restarts="How often to start again after a failure, a preemption or the limit.",
    name="What the job's name begins with. The default is your login name.",
    log="A file for node 0's output, with one beside it for each other node. Old ones move aside.",
    discard="Do not keep the files that the job writes outside its mounts.",
    detach="Start the job, print its id, and do not wait for it.",
    dry_run="Print the docker commands, the sbatch script or the manifests, and start nothing.",
    platform="Of an alias that platforms share, the one to run. The default is this machine's.",
)
def launch(
    run: Run,
    ref: str,
    on: str = "docker",
    nodes: str = "1",
    gpus_per_node: str = "",
    level: str = "cpu",
    key: str | None = None,
    mount: Sequence[str] = (),
    env: Sequence[str] = (),
    workdir: str = "",
    user: str = "",
    time: str = "",
    name: str = "",
    log: str = "",
    detach: bool = False,
    dry_run: bool = False,
    platform: str = "",
    grace: str = "",
    restarts: str = "0",
    cpus: str = "",
    memory: str = "",
    secret: Sequence[str] = (),
    set: Sequence[str] = (),
    entrypoint: bool = False,
    discard: bool = False,
    with_: Sequence[str] = (),
) -> None:

    job_flags.require_form(
        "--name", name, r"([a-z][a-z0-9-]{0,39})?", "up to 40 of a-z, 0-9 and -, a letter first"
    )
    command = job_flags.command_in(sys.argv)
    if not (command and command[0]):
        raise BadInput("There is no command to run.", "Put it after `--`: -- torchrun train.py")
    if log and detach:
        raise BadInput("Nobody would write --log after --detach.", "Leave one of them out.")
    services = replace(run.services, overrides=set) if set else run.services
    launcher = services.launcher(on)
    time = time or getattr(services.settings, launcher.section).time or ""
    seconds = seconds_of("--time", time) if time else 0
    gpus = flags.gpu_count(gpus_per_node)
    job = Job(
        ref,
        command,
        seconds,
        user=job_flags.user(user) or launcher.default_user(),
        read_only=False,
        nodes=flags.node_count(nodes),
        env=job_flags.variables(env),
        secrets=job_flags.secrets(secret),
        mounts=job_flags.mounts(mount),
        workdir=job_flags.workdir(workdir),
        online=True,
        name=name or owner(),
        owner=owner(),
        grace=_grace_of(grace, seconds),
        restarts=flags.whole_number("--restarts", restarts, 0, _MAX_RESTARTS),
        cpus=flags.whole_number("--cpus", cpus, 1, _MAX_CPUS) if cpus != "" else 0,
        memory=job_flags.memory(memory),
        keeps_files=not discard,
    )
    require_in_a_registry(ref)
    launcher.validate(job, detach=detach)
    verified = verify_reference(services, ref, level, key, platform)
    _say_what_it_is(verified)
    job = _in_image(job, verified, entrypoint)
    job = launcher.sized(replace(job, gpus_per_node=_gpus_for(launcher, job, verified, gpus)))
    if not (dry_run or launcher.is_cluster):
        launcher.provide(verified.reference, verified.image.config.platform)
    if job.gpus_per_node and (launcher.is_cluster or not dry_run):
        _require_cuda_to_start(services, launcher, job, verified)
    if with_:
        # Importing the resolver would slow down every other start.
        from torchkiln.tasks.added_packages import with_packages

        job = with_packages(services, launcher, job, verified.image.config, with_, dry_run=dry_run)
    if dry_run:
        sys.stdout.buffer.write(os.fsencode(launcher.describe(job)))
    elif detach:
        _detach(launcher, job)
    else:
        size = f"{job.nodes} node(s) with {job.gpus_per_node} GPU(s) each"
        terminal.say(f"Running on {on}: {size}{f', for at most {time}' if time else ''}.")
        _run_to_its_end(launcher, job, Path(log) if log else None)


def _grace_of(text: str, limit: int) -> int:
    if not text:
        return min(_USUAL_GRACE_SECONDS, limit // 10) if limit else _USUAL_GRACE_SECONDS
    seconds = seconds_of("--grace", text)
    if limit and seconds >= limit:
        raise BadInput("--grace is a part of --time, so it must be shorter.", "Raise --time.")
    return seconds


def _say_what_it_is(verified: Verified) -> None:
    signed = (
        "the key signed that"
        if verified.authenticated
        else "with no key, nothing was authenticated"
    )
    terminal.say(f"{verified.reference} is certified at `{verified.certificate.level}`; {signed}.")
    if len(verified.platforms) > 1:
        terminal.say(f"It is for {verified.image.config.platform}. --platform takes another.")
    if verified.held:
        terminal.warn(f"It was {verified.held}")


def _in_image(job: Job, verified: Verified, own_entrypoint: bool) -> Job:
    config = verified.image.config
    return replace(
        job,
        image=str(verified.reference),
        entrypoint=job_flags.entrypoint(config, own_entrypoint),
        env={
            "PYTHONUNBUFFERED": "1",  # or a script's prints would come late
            "TORCHKILN_IMAGE_REF": str(verified.reference),  # an image cannot know its own digest
            **job.env,
        },
        workdir=job.workdir or config.runtime.get("WorkingDir", ""),
        volumes=list(config.runtime.get("Volumes", ())),
    )


def _gpus_for(launcher: Launcher, job: Job, verified: Verified, asked: int | None) -> int:
    level = verified.certificate.level
    if level == "cpu" and "cuda" not in stack_of_release(
        verified.certificate, verified.image.config
    ):
        if asked:
            raise BadInput(
                f"The image has no CUDA, so it cannot use the {asked} GPU(s) that it would book.",
                "Leave --gpus-per-node out, or take an image that `torchkiln pick` names.",
            )
        return 0
    gpus = launcher.default_gpus(job.nodes) if asked is None else asked
    if gpus and level == "cpu":
        terminal.warn("This image is certified on CPUs only. `--level gpu` would refuse it.")
    return gpus


def _require_cuda_to_start(
    services: Services, launcher: Launcher, job: Job, verified: Verified
) -> None:
    """Refuse a job that cannot use this machine's GPUs or, on a cluster, any of the fleet's."""
    config, settings = verified.image.config, services.settings
    if launcher.is_cluster:
        places = {
            f"the pool {name}": [Gpu(pool.gpu, pool.driver, pool.capability or "")]
            for name, pool in settings.fleet.items()
        }
    else:
        places = {"this machine": gpus_of(services.site.engine, usable_gpus(settings.gpus))}
    stack = stack_of_release(verified.certificate, config)
    env = {**config.env, **getattr(settings, launcher.section).env, **job.env}
    can_switch = bool(config.vendor_entrypoint) and launcher.can_write_to_the_image(
        job, config.user
    )
    # NGC's images name the link compat/lib, which only their entrypoint makes.
    paths = env.get("LD_LIBRARY_PATH", "").split(":")
    is_switched_on = any(path.rstrip("/").endswith(("/compat", "/lib.real")) for path in paths)
    unaided = {fact: text for fact, text in stack.items() if fact != "driver"}
    finding = _misfit_everywhere(stack if can_switch or is_switched_on else unaided, places)
    # On this machine a short trial has the last word, as the tables do not know every host.
    trial = replace(job, seconds=600, grace=0, restarts=0, keeps_files=False)
    if not finding or (not launcher.is_cluster and starts_after_all(launcher, trial)):
        return
    if with_forward := _misfit_everywhere(stack, places):
        raise Failed(f"The job cannot use the GPUs: {with_forward.reason}.", with_forward.fix)
    as_root = "Pass --user 0, or" if launcher.chooses_user and config.vendor_entrypoint else "Pass"
    raise Failed(
        f"The job needs CUDA's forward compatibility, and cannot switch it on: "
        f"{finding.reason.partition(';')[0]}, and the image has CUDA {stack['cuda']}.",
        f"{as_root} --env LD_LIBRARY_PATH with the image's folder of libcuda first, such as "
        "/usr/local/cuda/compat/lib.real. Or take an image that `torchkiln pick` names.",
    )


def _misfit_everywhere(stack: Mapping[str, str], places: Mapping[str, list[Gpu]]) -> Finding | None:
    findings = [misfit(stack, gpus, place) for place, gpus in places.items()]
    return findings[0] if findings and all(findings) else None


def _detach(launcher: Launcher, job: Job) -> None:
    if streams.input_is_waiting():
        raise BadInput(
            "A detached job cannot read standard input, and there is some.",
            "Mount it as a file. If it is not meant for the job, add `< /dev/null`.",
        )
    _refuse_a_prompt(job)
    identifier, advice = launcher.submit(job)
    terminal.say(advice)
    terminal.show(identifier)


def _run_to_its_end(launcher: Launcher, job: Job, log: Path | None) -> None:
    with ExitStack() as stack:
        if launcher.is_cluster or job.nodes > 1 or job.restarts:
            job = replace(job, stdin=stack.enter_context(streams.saved_input()))
        elif streams.is_at_a_terminal() and not log:
            job = replace(job, stdin="terminal")
        elif streams.has_stdin():
            job = replace(job, stdin="stream")
        _refuse_a_prompt(job)
        if log:
            stack.enter_context(streams.fresh_log(log))
        streams.outlast_the_terminal()
        outcome = launcher.run(job, log=log, on_line=_relay)
    if not outcome.succeeded:
        fix = (
            "Give it longer with --time, or let it go on with --restarts."
            if outcome.timed_out
            else ""
        )
        raise Failed(outcome.cause, fix, detail=outcome.others)
    if outcome.others:
        terminal.warn(outcome.others.rstrip())


def _refuse_a_prompt(job: Job) -> None:
    """Refuse a shell with nothing to read, which would exit with 0 as if it had worked."""
    program, *arguments = job.command
    if not job.stdin and Path(program).name in _PROMPTS and arguments in ([], ["-"]):
        raise BadInput(
            f"`{program}` would read its commands from standard input, and this job has none.",
            "Give it a script. Only one node on Docker, without --restarts, gets your terminal.",
        )


def _relay(line: str) -> None:
    """Print a line of the job's output unchanged. A reader that is gone must not end the job."""
    try:
        print(line, flush=True)
    except BrokenPipeError:
        terminal.drop_stdout()
    except OSError:  # The terminal has hung up, and our output is about to go to a file.
        pass
