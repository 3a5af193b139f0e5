"""Runs a selection of recipes from start to finish, on one node or on each of several."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from .. import machine
from ..errors import BadInput, Failed
from ..ranks import launch
from ..ranks.links import NodeFailure
from ..ranks.node_group import NodeGroup
from . import catalog
from .plan import Placement, in_rounds, plan
from .results import Check, Results, Verdict
from .supervisor import supervise

UNFINISHED = "recipes-finish"
"""The name of the check that reports a node failure, which is no recipe's fault."""
GPUS_START = "gpus-start"
"""The name of the check that reports GPUs that were given and do not start."""
ALREADY_RUN = "KILN_RECIPES_ALREADY_RUN"
"""The variable in which the host names the recipes that it ran first, in a job of their own."""
_FIXES_FOR_UNLIKE_NODES = {
    "torch": "Run `recipes doctor` on the node where it does not start.",
    "GPUs": "Ask the scheduler for one kind of node, and run `recipes doctor` on the odd one.",
    "software": "Start the same image, by its digest, on every node.",
    "recipes": "Start the same image with the same command on every node.",
}


@dataclass(frozen=True)
class Selection:
    names: Sequence[str]
    device: str | None = None
    ranks: int | None = None
    best_device_only: bool = False
    fabric: str | None = None


def run_recipes(selection: Selection, group: NodeGroup, show: Callable[[Check], None]) -> Results:
    """Runs the recipes. Node 0 calls `show` for each check, and any node for a node failure."""
    recipes, device, nodes = catalog.select(selection.names), selection.device, group.nodes
    recipes = [one for one in recipes if one.name not in os.getenv(ALREADY_RUN, "").split()]
    if selection.ranks is not None:
        launch.check_count(nodes.ranks_per_node(selection.ranks))
    started, clock = datetime.now(timezone.utc), time.monotonic()
    if device != "cuda":
        launch.start_fork_server()
    try:
        here, broken = machine.probe(), None
    except Failed as error:
        here, broken = machine.Machine(), str(error)
    gpu_failure = None if device == "cpu" else here.gpu_failure()
    if device == "cuda" and broken:
        raise BadInput(broken)
    if device == "cuda" and not gpu_failure:
        here.require_gpus()
    here = replace(here, gpus=here.gpus[: nodes.gpus_to_use(len(here.gpus))])
    devices = [device] if device else ["cpu", "cuda"] if here.gpus else ["cpu"]
    if selection.best_device_only:
        devices = devices[-1:]
    placements = plan(recipes, devices, here.gpus, machine.installed, selection.ranks, nodes.count)

    checks: list[Check] = []
    hosts = {}
    try:
        if nodes.count > 1:  # Containers and pods of one machine share its kernel.
            hosts = {"hosts": len(set(group.gather(machine.boot_id())))}
        _check_gpus_started(group, gpu_failure)
        _compare_nodes(group, here, broken, placements)
        for check in _run_placements(placements, broken, group, selection.fabric):
            checks.append(check)
            if group.is_leader:
                show(check)
        # Recipes that run side by side end in any order.
        order = [(one.recipe.name, one.device) for one in placements]
        checks.sort(key=lambda check: order.index((check.name, check.device)))
    except NodeFailure as error:
        checks += _unfinished(placements, checks, error, group)
        show(checks[-1])
    return Results(
        partial=bool(selection.names or device),
        started=started.strftime("%Y-%m-%dT%H:%M:%SZ"),
        seconds=round(time.monotonic() - clock, 2),
        hardware=here.hardware() | {"nodes": group.arrived, **hosts},
        versions=here.versions(),
        checks=checks,
    )


class _GpuFailure(NodeFailure):
    """A node's GPUs do not start."""


def _check_gpus_started(group: NodeGroup, own_failure: str | None) -> None:
    for node, failure in enumerate(group.gather(own_failure)):
        if failure:
            raise _GpuFailure(f"on node {node}, {failure}" if group.nodes.count > 1 else failure)


def _compare_nodes(
    group: NodeGroup, here: machine.Machine, broken: str | None, placements: list[Placement]
) -> None:
    facts = {
        "torch": [f"the error that {broken}" if broken else "one that starts"],
        "GPUs": count_gpus(here.gpus),
        "software": [f"{name} {version}" for name, version in here.versions().items()],
        "recipes": [f"{one.recipe.name} on {one.ranks} x {one.device}" for one in placements],
    }
    if difference := first_difference(group.gather(facts)):
        raise NodeFailure(difference)


def _run_placements(
    placements: list[Placement], broken_torch: str | None, group: NodeGroup, fabric: str | None
) -> Iterator[Check]:
    runnable = []
    for placement in placements:
        if placement.skip_reason:
            yield _check(placement, Verdict("not-run", placement.skip_reason))
        elif fault := placement.recipe.fault or broken_torch:
            yield _check(placement, Verdict("failed", fault))
        else:
            runnable.append(placement)
    print(f"Recipes to run: {len(runnable)}", file=sys.stderr)  # the host shows progress by it
    room = machine.spare_cores(), machine.spare_memory_bytes()
    for each in in_rounds(runnable, *room, group.nodes.count):
        for outcome in supervise(each.sets, each.at_once, group, fabric):
            yield _check(*outcome)


def _unfinished(
    placements: list[Placement], checks: list[Check], error: NodeFailure, group: NodeGroup
) -> list[Check]:
    done = {(check.name, check.device) for check in checks}
    name, what = (GPUS_START, "GPUs") if isinstance(error, _GpuFailure) else (UNFINISHED, "nodes")
    rest = [
        _check(one, Verdict("not-run", one.skip_reason or f"the {what} failed: see {name}"))
        for one in placements
        if (one.recipe.name, one.device) not in done
    ]
    failure = Check(name, "failed", "cpu", None, 0, group.arrived, 0.0, str(error), {}, {})
    return [*rest, failure]


def _check(placement: Placement, verdict: Verdict, seconds: float = 0.0) -> Check:
    ran = verdict.status != "not-run"
    return Check(
        name=placement.recipe.name,
        device=placement.device,
        backend=launch.BACKENDS[placement.device] if ran else None,
        ranks=placement.ranks if ran else 0,
        nodes=placement.nodes if ran else 1,
        seconds=round(seconds, 2),
        **vars(verdict),
    )


def count_gpus(gpus: Sequence[machine.Gpu]) -> list[str]:
    return [f"{count} x {name}" for name, count in Counter(gpu.name for gpu in gpus).items()]


def first_difference(nodes: Sequence[Mapping[str, list[str]]]) -> str | None:
    """Describes the first way in which the nodes differ, since results record only node 0."""
    for subject, fix in _FIXES_FOR_UNLIKE_NODES.items():
        first = nodes[0][subject]
        for number, node in enumerate(nodes):
            if node[subject] != first:
                return (
                    f"the nodes differ in {subject}: node 0 has {_only(first, node[subject])}, "
                    f"and node {number} has {_only(node[subject], first)}. {fix}"
                )
    return None


def _only(these: list[str], those: list[str]) -> str:
    own = [word for word in these if word not in those] or these
    return ", ".join([*own[:3], "..."] if len(own) > 3 else own) or "none"
