"""Reads the logs that a Slurm job writes, one for the script and one for each node."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.errors import Failed, tail
from torchkiln.launch.ending import Ending
from torchkiln.launch.job import Job, OnLine, ignore
from torchkiln.launch.slurm.sbatch import MARKER

_EXITED = re.compile(rf"\n?{MARKER} node (\d+) exited with status (\d+) at ([\d.]+)\n?")
_NOT_PULLED = re.compile(f"{MARKER} the image cannot be pulled|pyxis: failed to import")
# For a node that was killed with the shell that would have said so.
_SRUN_BLAMES = re.compile(r"srun: error: \S+ tasks? (\d+)\S*: (.+)")


@dataclass
class SlurmLogs:
    folder: Path
    """Named as the job is."""
    on_line: OnLine = ignore
    _followed: int = 0

    def of_node(self, node: int) -> Path:
        return self.folder / f"{self.folder.name}.{node}.log"

    def follow(self, *, to_the_end: bool = False) -> None:
        """Pass on node 0's new lines, once each is whole."""
        news = self._read(self.of_node(0), self._followed)
        whole = news if to_the_end else news[: max(map(news.rfind, (b"\n", b"\r"))) + 1]
        self._followed += len(whole)
        for line in whole.splitlines():
            if not _EXITED.match(text := line.decode(errors="replace")):
                self.on_line(text)

    def outputs(self, job: Job) -> dict[int, str]:
        return {node: _EXITED.sub("", text) for node, text in enumerate(self._of_nodes(job))}

    def explain(self, ending: Ending, job: Job) -> Ending:
        """Find the node that failed first; or raise, if the command was never started."""
        if ending.status == 0:
            return ending
        script = self._read(self.folder / f"{self.folder.name}.log").decode(errors="replace")
        texts = [script, *self._of_nodes(job)]
        if unpulled := next(filter(_NOT_PULLED.search, texts), None):
            raise Failed(
                f"The cluster cannot pull {job.image}.",
                "Check that its nodes reach the registry, have a login for it, and have the "
                "runtime that slurm.runtime names.",
                detail=tail(unpulled, 6),
            )
        if not self.of_node(0).exists():
            cause = f"The job ended before its nodes began. {ending.cause(job)}".rstrip()
            unshared = f"It wrote no log. Set slurm.folder, now {self.folder.parent}, to a folder "
            fix = "Check the settings under `slurm`." if script else f"{unshared}that they share."
            raise Failed(cause, fix, detail=tail(script, 10))
        if ending.timed_out or ending.remark:
            return ending
        if exits := [found for text in texts[1:] for found in _EXITED.findall(text)]:
            node, status, _ = min(exits, key=lambda found: float(found[2]))
            return Ending(int(status), int(node))
        if blamed := _SRUN_BLAMES.search(script):
            return Ending(ending.status, int(blamed[1]), f"srun says: {blamed[2]}.")
        return replace(ending, remark=f"The job failed:\n{tail(script, 5)}")

    def _of_nodes(self, job: Job) -> list[str]:
        return [self._read(self.of_node(n)).decode(errors="replace") for n in range(job.nodes)]

    def _read(self, path: Path, offset: int = 0) -> bytes:
        with suppress(FileNotFoundError):
            if path in self.folder.iterdir():  # listing makes NFS notice what other hosts made
                with path.open("rb") as file:
                    file.seek(offset)
                    return file.read()
        return b""
