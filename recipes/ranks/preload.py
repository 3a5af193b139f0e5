"""Slow imports, made once in the fork server, so that CPU ranks start quickly."""

import importlib

MODULES = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint")

failure: Exception | None = None
"""Saved for a rank to raise, because retrying a failed import gives a misleading error."""
try:
    for name in MODULES:
        importlib.import_module(name)
except Exception as error:
    failure = error
