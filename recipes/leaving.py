"""Ends a process that was a gloo rank with its true exit status.

gloo's threads outlive `destroy_process_group`. One that frees a tensor while Python is being torn
down aborts the process, and torchrun or srun would then report a finished run as failed.
"""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


def exit_with(work: Callable[[], int]) -> NoReturn:
    """Runs `work` and exits with its status. Exit handlers that it registers still run."""
    status: int | None = None

    @atexit.register  # The first to be registered is the last to run.
    def skip_teardown() -> None:
        torch = sys.modules.get("torch")
        # GPU ranks exit normally: they do not use gloo, and a profiler flushes at exit.
        if status is not None and torch and not torch.cuda.is_initialized():
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.flush()
            os._exit(status)

    status = work()
    sys.exit(status)
