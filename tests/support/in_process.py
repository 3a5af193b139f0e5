"""Runs the command line in the tests' own process, which saves starting Python for each call."""

import importlib
import io
import os
import signal
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

from tests.support.workspace import Finished, Kiln
from torchkiln import credentials, terminal
from torchkiln.tasks.program import main


class InProcessKiln(Kiln):
    def run(self, arguments, env):
        # `invoke` imports the workspace's tasks.py, and Python reads its variables as it starts.
        variables = self.env | env
        if self.program != "torchkiln" or any(name.startswith("PYTHON") for name in variables):
            return super().run(arguments, env)
        status = 0
        with (
            chdir(self.root),
            patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
            patch.multiple(sys, argv=[self.program, *map(str, arguments)], stdin=io.StringIO()),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
            _as_a_new_process(),
        ):
            try:
                main()
            except SystemExit as ending:
                status = ending.code or 0
        return Finished(status, out.getvalue(), err.getvalue())


@contextmanager
def _as_a_new_process():
    """A command finds nothing of an earlier one, and leaves nothing to a later test."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    _forget()
    try:
        yield
    finally:
        _forget()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _forget():
    importlib.reload(terminal)  # it remembers --verbose and --json
    credentials._secrets.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("torchkiln."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
