"""The tasks: arguments in, tables out. A workspace's tasks.py imports `namespace`.

Each task is in the file of its name. It imports the code that does its work only when it runs,
so that `--list` and the shell's completion are quick.
"""

import sys
from importlib import import_module

from invoke.collection import Collection

GROUPS = {
    "Start": ["init", "setup", "status"],
    "Build, certify and publish": ["lock", "render", "build", "test", "stage", "push"],
    "Keep images current": ["bump", "diff", "review", "reproduce"],
    "Find and use an image": ["catalog", "pick", "verify", "report", "launch"],
    "Run the registry": ["audit", "rollback", "revoke", "mirror", "prune"],
    "Set up CI and editors": ["matrix", "schema"],
    "Clean up": ["clean", "down"],
}
"""Every task, as `--help` lists them."""

# invoke turns bytecode off, and a checkout would then be compiled anew on every run.
sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)

_NAMES = [name for names in GROUPS.values() for name in names]
namespace = Collection(*(getattr(import_module(f"{__name__}.{name}"), name) for name in _NAMES))
