"""One rank of `recipes train`, up to its first step. It writes the ranks' largest peak, in MB."""

import os
import resource
import runpy
from pathlib import Path
from typing import Any

from kiln_recipes.training.trainer import Trainer


def report_and_exit(trainer: Any, batch: object) -> None:
    peaks = trainer.world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    Path("peak").write_text(str(max(peaks)))
    trainer.world.barrier()
    os._exit(0)


if __name__ == "__main__":
    Trainer.step = report_and_exit
    runpy.run_module("kiln_recipes", run_name="__main__")
