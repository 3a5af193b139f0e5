"""The `launch` task."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torchkiln import flags, terminal
from torchkiln.errors import BadInput
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import LEVEL, REF

if TYPE_CHECKING:
    from torchkiln.pipeline.run import Run

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MAX_DAYS = 365
_MAX_RESTARTS = 1000
_USUAL_GRACE_SECONDS = 120


@kiln_task(
    ref=REF,
    on="The launcher: docker (the default), or a cluster such as slurm or kubernetes.",
    nodes="How many nodes. The command runs once on each, with torchrun's PET_* variables set.",
    gpus_per_node="For a CUDA image the default is all that Docker has, or 1 on a cluster.",
    level=LEVEL,
    key="The public key that the certificate must be signed with.",
    mount="SOURCE:/TARGET[:ro], where SOURCE is a path, a volume or a claim. Repeatable.",
    env="NAME=VALUE, or NAME to pass on your own. Repeatable.",
    workdir="Where the command starts. The default is the image's own.",
    user="UID[:GID]. The default is yours on Docker, and the image's on Kubernetes.",
    time="The job's limit, such as 90m, 12h or 2d. The default is 24h.",
    grace="How much of --time is for saving, after SIGTERM. The default is 2m, or a tenth if less.",
    restarts="How often to start again after a failure, a preemption or the limit.",
    name="What the job's name begins with.",
    log="A file for node 0's output. The other nodes get one each beside it.",
    detach="Leave the job to the cluster, and print its id.",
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
    time: str = "24h",
    name: str = "torchkiln",
    log: str = "",
    detach: bool = False,
    dry_run: bool = False,
    platform: str = "",
    grace: str = "",
    restarts: str = "0",
) -> None:
    """Verify an image, and run a command in it: launch REF [--options] -- COMMAND"""
    from torchkiln.launch.site import parse_mount
    from torchkiln.pipeline.launch import LaunchOptions, check_reference, job_for, run_to_its_end
    from torchkiln.pipeline.verify import verify_reference

    _require("--workdir", workdir, r"(/.*)?", "an absolute path")
    _require("--user", user, r"(\d{1,10}(:\d{1,10})?)?", "UID or UID:GID, in numbers")
    _require("--name", name, r"[a-z][a-z0-9-]{0,39}", "up to 40 of a-z, 0-9 and -, a letter first")
    if log and detach:
        raise BadInput("Nobody would write --log after --detach.", "Leave one of them out.")
    options = LaunchOptions(
        command=_command(sys.argv),
        seconds=(seconds := _seconds("--time", time)),
        grace=_grace(grace, seconds),
        restarts=flags.whole_number("--restarts", restarts, 0, _MAX_RESTARTS),
        nodes=flags.node_count(nodes),
        gpus_per_node=flags.gpu_count(gpus_per_node),
        env=dict(map(_variable, env)),
        mounts=[parse_mount(text, Path.cwd()) for text in mount],
        workdir=workdir or None,
        user=user or None,
        name=name,
    )
    check_reference(ref)
    launcher = run.services.launcher(on)
    launcher.validate(user=options.user, detach=detach)
    verified = verify_reference(run.services, ref, level, key, platform)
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
    job = job_for(launcher, options, verified)
    if dry_run:
        sys.stdout.buffer.write(os.fsencode(launcher.describe(job)))
    elif detach:
        identifier, advice = launcher.submit(job)
        terminal.say(advice)
        terminal.show(identifier)
    else:
        size = f"{job.nodes} node(s) with {job.gpus_per_node} GPU(s) each"
        terminal.say(f"Running on {on}: {size}, for at most {time}.")
        run_to_its_end(launcher, job, verified, Path(log) if log else None, _relay)


def _relay(line: str) -> None:
    """The output is the user's own, so it goes on as it came. A closed pipe ends no training."""
    try:
        print(line, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _command(argv: Sequence[str]) -> Sequence[str]:
    """invoke's own `remainder` joins the words, and loses their quoting."""
    command = argv[argv.index("--") + 1 :] if "--" in argv else []
    if not (command and command[0]):
        raise BadInput("There is no command to run.", "Put it after `--`: -- torchrun train.py")
    if command[0].startswith("-"):
        raise BadInput(f"{command[0]} is not a command.", "Put the options before `--`.")
    return command


def _grace(text: str, limit: int) -> int:
    if not text:
        return min(_USUAL_GRACE_SECONDS, limit // 10)
    if (seconds := _seconds("--grace", text)) >= limit:
        raise BadInput("--grace is a part of --time, so it must be shorter.", "Raise --time.")
    return seconds


def _seconds(flag: str, text: str) -> int:
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    _require(flag, text, r"(\d{1,9}[dhms])+", "it with a unit, as in 90m, 12h or 1d12h")
    seconds = sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"(\d+)(\D)", text))
    if not 0 < seconds <= _MAX_DAYS * _UNITS["d"]:
        raise BadInput(f"{flag} cannot be {text!r}.", f"Write from 1s to {_MAX_DAYS}d.")
    return seconds


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    _require("--env", name, r"[A-Za-z_]\w*", "NAME=VALUE, with letters, digits and _ in the name")
    if not has_value and name not in os.environ:
        raise BadInput(f"--env {name} has no value.", f"Write {name}=VALUE, or export {name}.")
    return name, value if has_value else os.environ[name]


def _require(flag: str, value: str, pattern: str, form: str) -> None:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise BadInput(f"{flag} cannot be {value[:200]!r}.", f"Write {form}.")
