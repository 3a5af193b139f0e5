"""Starts ranks on this host, and makes sure that none outlives its parent."""

import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from ..errors import BadInput, Failed
from ..machine import cores
from .node_group import NodeGroup

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
MAX_RANKS = 64
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# NGC sets this to 1, and older torch then uses TF32 for fp32 whatever the program asks for.
TF32_OVERRIDE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


@dataclass(frozen=True)
class Rank:
    number: int
    process: BaseProcess
    pipe: Connection

    def signal(self, number: int) -> None:
        if self.process.pid is not None and self.process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def is_ready(self) -> bool:
        return self.pipe.poll() or not self.process.is_alive()

    def receive(self) -> object:
        """The rank's message, or None if it died without sending one."""
        with suppress(EOFError, OSError):
            return self.pipe.recv() if self.pipe.poll() else None
        return None

    def cause_of_death(self) -> str:
        self.process.join(5)
        status = self.process.exitcode
        if status is None or status >= 0:
            return f"rank {self.number} exited with status {status}"
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"rank {self.number} was killed by {signal.Signals(-status).name}{hint}"


def check_count(count: int) -> None:
    if not 1 <= count <= MAX_RANKS:
        raise BadInput(f"cannot start {count} ranks on one host. Ask for 1 to {MAX_RANKS}.")


def scratch() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:
        raise Failed(
            "no temporary folder can be written, as on a read-only root. "
            "Start with --tmpfs /tmp:exec, mount an emptyDir at /tmp, or set TMPDIR."
        ) from None


def start_fork_server() -> None:
    """Starts the process that CPU ranks fork from. It imports torch in the background."""
    scratch()  # The fork server's socket goes there.
    multiprocessing.set_forkserver_preload([f"{__package__}.preload"])
    # It must outlive a signal to our process group, or every rank would be reported as dead.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        with _environment({"CUDA_VISIBLE_DEVICES": "", TF32_OVERRIDE: "0"}):
            multiprocessing.forkserver.ensure_running()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def launch(
    entry: str, device: str, count: int, *arguments: object, group: NodeGroup | None = None
) -> Iterator[list[Rank]]:
    """Calls `main(pipe, *arguments)` of the module `entry` in each of `count` new processes.

    With a node group, they form one job with `count` processes on each of the other nodes.
    """
    check_count(count)
    if device == "cpu":
        start_fork_server()
    ranks: list[Rank] = []
    group = group or NodeGroup()
    nodes = group.nodes
    with (
        tempfile.TemporaryDirectory(prefix="recipes-", dir=scratch()) as folder,
        group.rendezvous() as across_nodes,
    ):
        try:
            for local in range(count):
                number = nodes.number * count + local
                variables = {
                    "RANK": str(number),
                    "LOCAL_RANK": str(local),
                    "WORLD_SIZE": str(nodes.count * count),
                    "LOCAL_WORLD_SIZE": str(count),
                    # A file needs no free port, and no host name that resolves.
                    "KILN_RENDEZVOUS": Path(folder, "rendezvous").as_uri(),
                    "OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS", str(cores() // count or 1)),
                    **across_nodes,
                }
                ranks.append(_start(number, device, entry, variables, arguments))
            yield ranks
        finally:
            _stop(ranks)


def _start(
    number: int, device: str, entry: str, variables: dict[str, str], arguments: tuple[object, ...]
) -> Rank:
    ours, theirs = multiprocessing.Pipe()
    forked, spawned = (
        multiprocessing.get_context("forkserver"),
        multiprocessing.get_context("spawn"),
    )
    # CUDA does not survive a fork.
    context = forked if device == "cpu" else spawned
    process = context.Process(target=_run_rank, args=(entry, variables, theirs, arguments))
    with _environment({TF32_OVERRIDE: "0"}):
        process.start()
    theirs.close()
    return Rank(number, process, ours)


def _stop(ranks: list[Rank]) -> None:
    for rank in ranks:
        rank.signal(signal.SIGKILL)
        if rank.process.pid is not None:
            with suppress(ProcessLookupError):
                os.killpg(rank.process.pid, signal.SIGKILL)
    for rank in ranks:
        rank.process.join(30)
        rank.pipe.close()


def _run_rank(
    entry: str, variables: dict[str, str], pipe: Connection, arguments: tuple[object, ...]
) -> None:
    os.setsid()  # Its own process group, so that killing it also kills its workers.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)  # As in a process that torchrun started.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    importlib.import_module(entry).main(pipe, *arguments)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
