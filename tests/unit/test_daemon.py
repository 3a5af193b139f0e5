"""A server in the background."""

import sys

from tests.support.servers import listens
from torchkiln.machine.daemon import Daemon

OUTLIVED_BY_A_THREAD = """
import ctypes, os, pathlib, signal, socket, sys, threading

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
server = socket.create_server(("127.0.0.1", 0))
pathlib.Path(sys.argv[1]).write_text(str(server.getsockname()[1]))
signal.sigtimedwait([signal.SIGTERM], 60)
threading.Timer(0.5, os._exit, [0]).start()
ctypes.CDLL(None).pthread_exit(None)
"""


def test_a_stopped_server_has_given_up_its_port(tmp_path):
    daemon, port = Daemon("server", tmp_path), tmp_path / "port"
    command = [sys.executable, "-c", OUTLIVED_BY_A_THREAD, str(port)]
    daemon.start(command, lambda: port.exists() and bool(port.read_text()))

    assert daemon.stop()

    assert not listens(int(port.read_text()))
