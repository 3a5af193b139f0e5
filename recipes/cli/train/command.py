"""Decides where a run's ranks come from, starts them if need be, and passes signals on."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import replace
from math import inf
from multiprocessing.connection import wait
from pathlib import Path

from ... import machine
from ...errors import EXPECTED, BadInput, Failed
from ...files import make_folder
from ...ranks import cluster, launch
from ...ranks.launch import STOP_SIGNALS
from ...ranks.node_group import POLL_SECONDS, NodeGroup, run_on_each_node
from . import folder, options, record
from .config import Config, from_values
from .data import store
from .data.rows import read_rows
from .estimate import GIB, Hardware
from .options import Values
from .placement import check_libraries, place, with_launcher_ranks
from .request import JobRequest

UNDER_NSYS = "KILN_UNDER_NSYS"
GRACE_SECONDS = 1.0
EXIT_SECONDS = 60
USUAL_GPUS_PER_HOST = 8


def train(arguments: argparse.Namespace) -> int:
    variables, given = cluster.rank_variables(os.environ), options.given(arguments)
    repeated = record.read(arguments.from_record) if arguments.from_record else None
    if arguments.dry_run:
        return _dry_run(options.stretches(repeated, given)[-1].options, arguments.gpu_memory)
    if arguments.gpu_memory:
        raise BadInput("--gpu-memory is for planning. Give --dry-run too, or leave it out.")
    if "out" not in given:
        raise BadInput("--out is missing. Name a folder for the run.")
    out = Path(given["out"]).absolute()
    if given.get("profile") == "nsys" and UNDER_NSYS not in os.environ:
        node = f"node{os.environ['PET_NODE_RANK']}" if "PET_NODE_RANK" in os.environ else "run"
        _restart_under_nsys(out / "profile", f"rank{variables['RANK']}" if variables else node)
    return run_on_each_node(lambda group: _train(given, repeated, out, variables, group))


def _train(
    given: Values,
    repeated: record.Record | None,
    out: Path,
    variables: dict[str, str] | None,
    group: NodeGroup,
) -> int:
    saved = folder.steps_saved(out)
    stretches = [one for one in options.stretches(repeated, given) if (one.until or inf) > saved]
    configs = [from_values(stretch.options) for stretch in stretches]
    _read_first_rows(folder.continued(configs[0], folder.begun(out)))
    make_folder(out)
    if group.nodes.count > 1:
        _check_shared(out, group)
    if variables and given.get("ranks", started := int(variables["WORLD_SIZE"])) != started:
        raise BadInput(f"--ranks is {given['ranks']}, but {started} were started. Leave it out.")
    requests = []
    for config, stretch in zip(configs, stretches, strict=True):
        config, gpus = _placed(config, variables, group)
        requests.append(
            JobRequest(config, out, given.get("profile"), repeated, gpus, stretch.until)
        )
    if not variables:
        return next(filter(None, (_start_ranks(request, group) for request in requests)), 0)
    os.environ.update(variables | {launch.TF32_OVERRIDE: "0"})
    if requests[0].config.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from . import rank

    return rank.run(*requests)


def _placed(
    config: Config, variables: dict[str, str] | None, group: NodeGroup
) -> tuple[Config, int]:
    """The config with its ranks, and how many of this node's GPUs the run may use."""
    if variables:
        config = replace(config, ranks=int(variables["WORLD_SIZE"]))
    here = _machine_for(config)
    if config.device == "cuda":
        here.require_gpus()
    gpus = len(here.gpus) if variables else group.nodes.gpus_to_use(len(here.gpus))
    config = with_launcher_ranks(config, gpus, group.nodes)
    check_libraries(config := place(config, gpus * group.nodes.count, not variables))
    return config, gpus


def _machine_for(config: Config) -> machine.Machine:
    here = machine.Machine() if config.device == "cpu" else machine.probe()
    if failure := here.gpu_failure():
        raise Failed(failure)
    return here


def _read_first_rows(config: Config) -> None:
    """Most mistakes show in the first row, so they are refused at once."""
    for name in (*config.data, *config.eval_data):
        if not store.read_about(Path(name), store.PLAN):
            next(read_rows([name], config), None)


def _dry_run(values: Values, gpu_memory: float | None) -> int:
    config = from_values(values, required=["model"])
    if gpu_memory:
        config = place(replace(config, device="cuda"), config.ranks or 1, own_ranks=False)
        hardware = Hardware(USUAL_GPUS_PER_HOST, None, int(gpu_memory * GIB))
    else:
        gpus = _machine_for(config).gpus
        config = place(config, max(len(gpus), config.device == "cuda"), own_ranks=False)
        size = min((gpu.memory_mib * 2**20 for gpu in gpus), default=None)
        per_host = launch.MAX_RANKS if config.device == "cpu" else len(gpus) or USUAL_GPUS_PER_HOST
        is_here = config.device == "cpu" or gpus
        hardware = Hardware(per_host, machine.memory_bytes() if is_here else None, size)
    check_libraries(config)
    from .planning import dry_run

    print(dry_run(config, hardware))
    return 0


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
