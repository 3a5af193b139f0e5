"""Checks that all nodes have the same hardware and software, since results record only one's."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..machine import Gpu

FIXES = {
    "torch": "Run `recipes doctor` on the node where it does not start.",
    "GPUs": "Ask the scheduler for one kind of node, and run `recipes doctor` on the odd one.",
    "software": "Start the same image, by its digest, on every node.",
    "recipes": "Start the same image with the same command on every node.",
}


def describe(gpus: Sequence[Gpu]) -> list[str]:
    return [f"{count} x {name}" for name, count in Counter(gpu.name for gpu in gpus).items()]


def difference(nodes: Sequence[Mapping[str, list[str]]]) -> str | None:
    """Describes the first difference. Each node has a list of values for each key of FIXES."""
    for subject, fix in FIXES.items():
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
    return ", ".join(own[:3]) + ", ..." * (len(own) > 3) or "none"
