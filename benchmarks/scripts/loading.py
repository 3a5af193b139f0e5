"""One rank of a run under FSDP, up to its first step. It writes the ranks' largest peak, in MB."""

import resource
import sys
from datetime import timedelta
from pathlib import Path
from tempfile import mkdtemp

from kiln_recipes.cli.train.config import Config
from kiln_recipes.cli.train.job import Job
from kiln_recipes.cli.train.request import JobRequest
from kiln_recipes.leaving import exit_with
from kiln_recipes.ranks.world import join


def main(model: str, data: str, report: str) -> int:
    world = join("cpu", timedelta(minutes=10))
    config = Config(model=model, data=(data,), device="cpu", ranks=world.size, strategy="fsdp")
    Job(JobRequest(config, Path(world.on_first_rank(mkdtemp)), None, None), world)
    peaks = world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    world.on_first_rank(lambda: Path(report).write_text(str(max(peaks))))
    return 0


if __name__ == "__main__":
    exit_with(lambda: main(*sys.argv[1:]))
