"""Decides where a run's ranks come from, starts them if need be, and passes signals on."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from ... import machine
from ...errors import EXPECTED, BadInput, Failed
from ...files import make_folder
from ...ranks import cluster, launch
from ...ranks.node_group import POLL_SECONDS, NodeGroup, run_on_each_node
from ...ranks.nodes import Nodes
from ...training.strategies import STRATEGIES
from . import record
from .config import Config, from_values
from .data.rows import read_rows
from .request import STOP_SIGNALS, JobRequest

# With --from-record, giving the option on the left discards the recorded value on the right.
SUPERSEDES = {"epochs": "steps", "model": "revision", "device": "ranks"}
UNDER_NSYS = "KILN_UNDER_NSYS"
GRACE_SECONDS = 1.0
EXIT_SECONDS = 60


def train(arguments: argparse.Namespace) -> int:
    variables = cluster.rank_variables(os.environ)
    if arguments.profile == "nsys" and UNDER_NSYS not in os.environ:
        node = f"node{os.environ['PET_NODE_RANK']}" if "PET_NODE_RANK" in os.environ else "run"
        name = f"rank{variables['RANK']}" if variables else node
        _restart_under_nsys(arguments.out.absolute() / "profile", name)
    return run_on_each_node(lambda group: _train(arguments, variables, group))


def _train(
    arguments: argparse.Namespace, variables: dict[str, str] | None, group: NodeGroup
) -> int:
    given = vars(arguments)
    repeated_record = record.read(arguments.from_record) if arguments.from_record else None
    stale = {name: None for option, name in SUPERSEDES.items() if option in given}
    config = from_values((repeated_record["config"] if repeated_record else {}) | stale | given)
    for file in (*config.data, *config.eval_data):
        next(read_rows([file], config))  # Most mistakes show in the first row: refuse at once.
    out = arguments.out.absolute()
    make_folder(out)
    if group.nodes.count > 1:
        _check_shared(out, group)

    if variables:
        started = int(variables["WORLD_SIZE"])
        if given.get("ranks", started) != started:
            raise BadInput(f"--ranks is {config.ranks}, but {started} were started. Leave it out.")
        config = replace(config, ranks=started)
    here = machine.Machine() if config.device == "cpu" else machine.probe()
    if failure := here.gpu_failure():
        raise Failed(failure)
    if config.device == "cuda":
        here.require_gpus()
    gpus = len(here.gpus) if variables else group.nodes.gpus_to_use(len(here.gpus))
    config = place(
        _with_launcher_ranks(config, gpus, group.nodes), gpus * group.nodes.count, not variables
    )
    for library in ("transformers", STRATEGIES[config.strategy or ""].library):
        if library and not machine.installed(library):
            raise BadInput(
                f"this run needs {library}, which is not installed. Add it to the image."
            )

    request = JobRequest(config, out, arguments.profile, repeated_record, gpus)
    if not variables:
        return _start_ranks(request, group)
    os.environ.update(variables | {launch.TF32_OVERRIDE: "0"})
    if config.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from . import rank

    return rank.run(request)


def place(config: Config, gpus: int, own_ranks: bool) -> Config:
    """Fills in device, ranks and strategy, and refuses what cannot work."""
    device = config.device or ("cuda" if gpus else "cpu")
    asked = STRATEGIES.get(config.strategy or "")
    if asked is None or asked.one_process:
        ranks = config.ranks or (gpus if device == "cuda" and asked is None else 1)
    else:
        ranks = config.ranks or (gpus if device == "cuda" else max(2, asked.min_ranks))
    name = config.strategy or ("ddp" if ranks > 1 else "single")
    strategy = STRATEGIES[name]
    if strategy.one_process and ranks > 1:
        raise BadInput(f"--strategy {name} is one process, not {ranks}. Use ddp or fsdp.")
    if ranks < strategy.min_ranks:
        raise BadInput(f"--strategy {name} needs {strategy.min_ranks} ranks, and has {ranks}.")
    if own_ranks and device == "cuda" and ranks > gpus:
        raise BadInput(f"--ranks is {ranks}, and each needs a GPU: torch sees {gpus}.")
    if config.precision == "fp8" and (config.activation_checkpointing or not strategy.fp8):
        other = "--activation-checkpointing" if strategy.fp8 else f"--strategy {name}"
        raise BadInput(f"Transformer Engine's layers do not work with {other}. Use bf16.")
    return replace(config, device=device, ranks=ranks, strategy=name)


def _with_launcher_ranks(config: Config, gpus: int, nodes: Nodes) -> Config:
    """Sets the number of ranks from the PET_ variables, unless they describe a single process."""
    if nodes.count == 1 and (gpus or nodes.processes in (None, 1)):
        return config
    return replace(config, ranks=config.ranks or nodes.count * (gpus or nodes.processes or 1))


def _check_shared(out: Path, group: NodeGroup) -> None:
    with tempfile.NamedTemporaryFile(dir=out, prefix=".node-") as mark:
        first = group.gather(Path(mark.name).name)[0]
        seen = group.gather((out / first).exists())
    if not all(seen):
        raise BadInput(
            f"node {seen.index(False)} does not see what node 0 writes in {out}, where the tokens "
            "and checkpoints go. Mount one shared folder there on every node."
        )


def _restart_under_nsys(folder: Path, name: str) -> None:
    nsys = shutil.which("nsys")
    if nsys is None:
        raise BadInput("nsys is not on PATH. NGC images have it; elsewhere use --profile torch.")
    make_folder(folder)
    options = ["--trace=cuda,nvtx,osrt", "--force-overwrite=true", f"--output={folder / name}"]
    command = [nsys, "profile", *options, sys.executable, *sys.orig_argv[1:]]
    os.execve(nsys, command, os.environ | {UNDER_NSYS: "1"})


def _start_ranks(request: JobRequest, group: NodeGroup) -> int:
    device, count = (
        str(request.config.device),
        group.nodes.ranks_per_node(request.config.ranks or 1),
    )
    if len(set(group.gather(f"{count} x {device}"))) > 1:
        raise BadInput(
            f"this node has {count} ranks on {device}, and another node differs. "
            "Give every node the same GPUs and the same command."
        )
    with launch.launch(f"{__package__}.rank", device, count, request, group=group) as ranks:

        def forward_signal(number: int, _: object) -> None:
            for rank in ranks:
                rank.signal(number)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # The next Ctrl-C kills.

        for number in STOP_SIGNALS:
            signal.signal(number, forward_signal)
        try:
            return int(max(group.gather(_await_status(ranks, group))))
        except EXPECTED as error:
            group.abort(str(error))  # Report it first, or other nodes would blame lost ranks.
            raise


def _await_status(ranks: list[launch.Rank], group: NodeGroup) -> int:
    """Waits until every rank has sent its exit status, or one has sent an error."""
    pending, status = list(ranks), 0
    while pending:
        handles = [handle for rank in pending for handle in (rank.pipe, rank.process.sentinel)]
        wait(handles, POLL_SECONDS)
        group.check()
        for rank in [rank for rank in pending if rank.is_ready()]:
            answer = rank.receive()
            if isinstance(answer, int):
                status = answer
                pending.remove(rank)
                continue
            time.sleep(GRACE_SECONDS)  # If another rank has died, that is the root cause.
            for other in [other for other in pending if other.process.exitcode]:
                if -(other.process.exitcode or 0) in STOP_SIGNALS:  # Before the first step.
                    return 128 - (other.process.exitcode or 0)
                raise Failed(f"{other.cause_of_death()}. Run the same command again to resume.")
            if not isinstance(answer, BadInput):
                group.check()
            raise answer if isinstance(answer, Exception) else Failed(rank.cause_of_death())
    for rank in ranks:
        rank.process.join(EXIT_SECONDS)  # A profiler writes its buffers out as a process ends.
    return status
