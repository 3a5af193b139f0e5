"""Runs recipes one by one on a set of ranks, and reports which one crashes or hangs.

Several sets can run at once. Each is a generator that yields what it waits for, so that one
thread serves them all, and a signal to it stops them all.
"""

import os
import re
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from enum import IntEnum
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from ..ranks.launch import Rank, launch, scratch
from ..ranks.node_group import POLL_SECONDS, NodeGroup
from .plan import Placement, RankSet
from .results import Verdict

WORKER = f"{__package__}.worker"
START_SECONDS = 300
# When a rank dies its peers fail too. Wait this long, so that the root cause is the one reported.
GRACE_SECONDS = 1.0
LOG_LINES = 30


class Ending(IntEnum):
    """How a node's ranks ended. Across nodes, the lowest value is the root cause."""

    CRASHED = 0
    FAILED = 1
    HUNG = 2
    CANCELLED = 3
    NOT_RUN = 4
    PASSED = 5


class Outcome(NamedTuple):
    placement: Placement
    verdict: Verdict
    seconds: float


Awaited = list[Connection | int]
Running = Generator[Outcome | Awaited, None, None]


def supervise(
    sets: Sequence[RankSet], at_once: int, group: NodeGroup, fabric: str | None = None
) -> Iterator[Outcome]:
    """Runs the sets in their order, up to `at_once` at a time, and yields outcomes as they come."""
    with ExitStack() as stack:
        waiting = deque(stack.enter_context(closing(_run_set(one, group, fabric))) for one in sets)
        running: dict[Running, Awaited] = {}
        while waiting or running:
            while waiting and len(running) < at_once:
                running[waiting.popleft()] = []
            if all(running.values()):
                wait([one for awaited in running.values() for one in awaited], POLL_SECONDS)
            for run in list(running):
                step = next(run, None)
                if step is None:
                    del running[run]
                elif isinstance(step, Outcome):
                    running[run] = []
                    yield step
                else:
                    running[run] = step


def _run_set(rank_set: RankSet, group: NodeGroup, fabric: str | None) -> Running:
    """Runs one set. If its recipes are placed on one node, each node has a run of its own."""
    waiting, first = deque(rank_set.placements), rank_set.placements[0]
    device, count = first.device, first.ranks // first.nodes
    joined, env = group if first.nodes > 1 else None, dict(first.recipe.needs.env or {})
    if threads := rank_set.threads:
        asked = os.getenv("OMP_NUM_THREADS", "")
        env["OMP_NUM_THREADS"] = str(min(threads, int(asked)) if asked.isdecimal() else threads)
    while waiting:
        with (
            tempfile.TemporaryDirectory(prefix="recipes-", dir=scratch()) as name,
            launch(WORKER, device, count, device, Path(name), fabric, env, group=joined) as ranks,
        ):
            folder = Path(name)
            ending = yield from _await_verdict(ranks, START_SECONDS, folder, group)
            start = _combine_nodes(group, *ending)
            if start.status != "passed":
                verdict = Verdict("failed", f"the ranks did not start: {start.message}")
                yield from (Outcome(placement, verdict, 0.0) for placement in waiting)
                return
            while waiting:
                placement, clock = waiting.popleft(), time.monotonic()
                for rank in ranks:
                    with suppress(OSError):  # A dead rank is noticed below.
                        rank.pipe.send(placement.recipe)
                limit = placement.recipe.needs.seconds
                ending = yield from _await_verdict(ranks, limit, folder, group)
                verdict = _combine_nodes(group, *ending)
                yield Outcome(placement, verdict, time.monotonic() - clock)
                if verdict.status == "failed":
                    break  # These ranks may be stuck in a collective. The rest get new ones.


def _combine_nodes(group: NodeGroup, ending: Ending, verdict: Verdict) -> Verdict:
    if group.nodes.count == 1:
        return verdict
    reports = group.gather([ending, asdict(verdict)])
    node = min(range(len(reports)), key=lambda number: reports[number][0])
    fields = reports[node][1]
    if fields["status"] == "failed":
        fields["message"] = f"on node {node}, {fields['message']}"
    return Verdict(**fields)


def _await_verdict(
    ranks: list[Rank], limit: float, folder: Path, group: NodeGroup
) -> Generator[Awaited, None, tuple[Ending, Verdict]]:
    pending = {rank.pipe: rank for rank in ranks}
    verdicts: dict[Rank, Verdict] = {}
    deadline = overdue = time.monotonic() + limit
    while pending and time.monotonic() < deadline:
        yield [*pending, *(rank.process.sentinel for rank in pending.values())]
        for pipe, rank in list(pending.items()):
            if not rank.is_ready():
                continue
            verdict = rank.receive()
            if not isinstance(verdict, Verdict):
                _show_log(rank, folder)
                cause = f"{rank.cause_of_death()}{_stack_location(rank, folder)}"
                return Ending.CRASHED, Verdict("failed", cause)
            verdicts[pending.pop(pipe)] = verdict
        group.check()
        failed_elsewhere = any(ending <= Ending.HUNG for ending, _ in group.pending_values())
        if failed_elsewhere or any(one.status == "failed" for one in verdicts.values()):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    for rank, verdict in verdicts.items():
        if verdict.status == "failed":
            _show_log(rank, folder)
            return Ending.FAILED, verdict
    if pending and deadline < overdue:
        return Ending.CANCELLED, Verdict("failed", "another node failed")
    if pending:
        return Ending.HUNG, _hung(next(iter(pending.values())), limit, folder)
    skipped = next((one for one in verdicts.values() if one.status == "not-run"), None)
    return (Ending.NOT_RUN, skipped) if skipped else (Ending.PASSED, verdicts[ranks[0]])


def _hung(rank: Rank, limit: float, folder: Path) -> Verdict:
    rank.signal(signal.SIGUSR1)  # The worker answers with its stack.
    time.sleep(GRACE_SECONDS)
    _show_log(rank, folder)
    return Verdict(
        "failed",
        f"rank {rank.number} did not finish within {limit:g} s{_stack_location(rank, folder)}",
    )


def _stack_location(rank: Rank, folder: Path) -> str:
    stack = r'Current thread .*\n\s+File "(.+)", line (\d+) in (.+)'
    found = re.search(stack, _read(folder / f"{rank.number}.log"))
    return f", in {found[3]} at {found[1]}:{found[2]}" if found else ""


def _show_log(rank: Rank, folder: Path) -> None:
    for kind in ("nccl", "log"):
        for line in _read(folder / f"{rank.number}.{kind}").splitlines()[-LOG_LINES:]:
            print(f"[rank {rank.number}] {line}", file=sys.stderr)


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
