"""The only code that talks to the engine: the SDK for images, the command line to build and run."""

from torchkiln.engine.client import Engine
from torchkiln.engine.containers import run_container, running_container, server_command

__all__ = ["Engine", "run_container", "running_container", "server_command"]
