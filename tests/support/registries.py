"""The two real registries that the tests can start. Each yields its host, on loopback."""

import shutil
import socket
from contextlib import contextmanager

from tests.support.programs import conda
from tests.support.servers import eventually, free_ports, serving
from torchkiln.machine.local_registry import LocalRegistry


@contextmanager
def distribution(folder):
    server = LocalRegistry(folder)
    try:
        yield server.start(first_port=0)
    finally:
        server.daemon.stop()
        shutil.rmtree(folder)


@contextmanager
def crane(folder):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    program, [port] = conda("crane", ["crane"]) / "crane", free_ports(1)
    options = [f"--address=127.0.0.1:{port}", f"--disk={folder}"]
    with serving(folder / "log", program, "registry", "serve", *options):
        eventually(listens, "crane's registry")
        yield f"127.0.0.1:{port}"
    shutil.rmtree(folder)


REGISTRIES = {"distribution": distribution, "crane": crane}
