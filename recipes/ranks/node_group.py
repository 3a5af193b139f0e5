"""Synchronises the nodes of a job, independently of their ranks, which may crash or hang.

Every node runs the same code and calls `gather` at the same points. Node 0 relays the messages.
"""

import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import EXPECTED, report
from ..network import interface_of
from .links import Link, NodeFailure, accept_nodes, connect_to_leader
from .nodes import TIMEOUT_VARIABLE, Nodes, nodes_from_environment

POLL_SECONDS = 0.1
LEAVE_SECONDS = 5


class NodeGroup:
    def __init__(self, nodes: Nodes | None = None) -> None:
        """Waits for all nodes to connect. If one does not, the first `gather` raises."""
        self.nodes = nodes = nodes or Nodes()
        self._links: list[Link] = []
        self._values: list[deque[Any]] = [deque() for _ in range(nodes.count)]
        self._failure: str | None = None
        self._status: int | None = None
        self._changed = threading.Condition()
        try:
            if nodes.number > 0:
                self._links.append(connect_to_leader(nodes))
            elif nodes.count > 1:
                for link in accept_nodes(nodes):
                    self._links.append(link)
        except NodeFailure as error:
            self._broadcast({"trouble": str(error)})
        self._listeners = [
            threading.Thread(target=self._listen, args=(link,), daemon=True) for link in self._links
        ]
        for listener in self._listeners:
            listener.start()

    @property
    def is_leader(self) -> bool:
        return self.nodes.number == 0

    @property
    def arrived(self) -> int:
        """How many nodes have connected. It is accurate only on node 0."""
        return 1 + len(self._links)

    def gather(self, value: Any) -> list[Any]:
        """Every node's JSON-serialisable value. Raises NodeFailure if a node has failed."""
        self._broadcast({"node": self.nodes.number, "value": value})
        with self._changed:
            self._changed.wait_for(lambda: all(self._values) or self._failure)
            if not all(self._values):
                raise NodeFailure(self._failure)
            return [values.popleft() for values in self._values]

    def check(self) -> None:
        if self._failure:
            raise NodeFailure(self._failure)

    def pending_values(self) -> list[Any]:
        """The values that other nodes have already sent for the next `gather`."""
        with self._changed:
            return [values[0] for values in self._values if values]

    @contextmanager
    def rendezvous(self) -> Iterator[dict[str, str]]:
        """Yields the environment variables that let new ranks on all nodes find each other."""
        if self.nodes.count == 1:
            yield {}
            return
        with socket.socket() as reservation:
            # Reserve the port without listening: rank 0 can bind it, but the OS won't hand it out.
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("", 0))
            port = self.gather(reservation.getsockname()[1])[0]
            link = self._links[0]
            address = link.local_address if self.is_leader else link.peer_address
            host = f"[{address}]" if ":" in address else address
            variables = {
                "KILN_RENDEZVOUS": f"tcp://{host}:{port}",
                "MASTER_ADDR": address,
                "MASTER_PORT": str(port),
            }
            # By default gloo resolves the host name, which in a container is often unreachable.
            if not os.getenv("GLOO_SOCKET_IFNAME") and (name := interface_of(link.local_address)):
                variables["GLOO_SOCKET_IFNAME"] = name
            yield variables

    def abort(self, reason: str) -> None:
        who = f"node {self.nodes.number} ({socket.gethostname()})"
        self._broadcast({"trouble": f"{who} gave up: {reason}"})

    def leave(self, status: int) -> int:
        """Returns node 0's exit status on every node. The others wait until node 0 has printed.

        They must not exit first: a scheduler may kill the whole job as soon as one node fails.
        """
        if self.is_leader:
            self._broadcast({"status": status})
        for listener in self._listeners:
            listener.join(LEAVE_SECONDS / len(self._listeners) if self.is_leader else None)
        for link in self._links:
            link.close()
        return (status or 1) if self._status is None else self._status

    def _broadcast(self, message: dict[str, Any], source: Link | None = None) -> None:
        for link in self._links:
            if link is not source:
                link.send(message)
        with self._changed:
            if "value" in message and message["node"] < self.nodes.count:
                self._values[message["node"]].append(message["value"])
            self._failure = self._failure or message.get("trouble")
            self._status = message.get("status", self._status)
            self._changed.notify_all()

    def _listen(self, link: Link) -> None:
        try:
            while self.is_leader or self._status is None:
                if message := link.receive():
                    self._broadcast(message, link)
        except TimeoutError:
            cause = (
                f"it was silent for {self.nodes.silence_seconds} s, so its host or the network is "
                "probably down, or it is frozen. Check that host; "
                f"{TIMEOUT_VARIABLE} sets the limit"
            )
        except (OSError, ValueError):
            cause = (
                "its connection closed, so it was probably killed: out of memory, preempted or "
                "evicted. Read its log, and the scheduler's"
            )
        else:
            return
        self._broadcast({"trouble": f"{link.name} was lost: {cause}."}, link)


def run_on_each_node(work: Callable[[NodeGroup], int]) -> int:
    """Runs `work` on each node that the PET_ variables describe. All get the same exit status."""
    group = NodeGroup(nodes_from_environment(os.environ))
    try:
        status = work(group)
    except EXPECTED as error:
        status = report(error)
        group.abort(str(error))
    sys.stdout.flush()
    return group.leave(status)
