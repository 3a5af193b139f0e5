"""A workspace on disk, driven through the real command line."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.formats.lock import Lock

REPOSITORY = Path(__file__).resolve().parents[2]
PROGRAMS = Path(sys.executable).parent


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)


@dataclass
class Kiln:
    root: Path
    env: dict = field(default_factory=dict)
    program: str = "torchkiln"

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            content
            if isinstance(content, bytes)
            else textwrap.dedent(content).lstrip("\n").encode()
        )
        return path

    def spec(self, content, image="app"):
        return self.write(f"images/{image}/image.yaml", content)

    def lock(self, image="app", variant="default"):
        path = self.root / f"images/{image}/{variant}.lock.json"
        return Lock.parse(path.read_text(), path)

    def added(self, image="app", variant="default"):
        return {p.name: p.version for s in self.lock(image, variant).sections for p in s.added}

    def start(self, *arguments, **env):
        return subprocess.Popen(
            [PROGRAMS / self.program, *arguments],
            cwd=self.root,
            env={**os.environ, **self.env, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, arguments, env):
        with self.start(*arguments, **env) as process:
            try:
                out, err = process.communicate(timeout=1400)
            finally:
                process.terminate()
        return Finished(process.returncode, out, err)

    def __call__(self, *arguments, status=0, **env):
        """Run a chain of tasks. It must end with `status`, and never with a traceback of ours."""
        finished = self.run(arguments, env)
        assert finished.status == status, finished.text
        assert "\nTraceback (most recent call last)" not in f"\n{finished.err}", finished.text
        return finished
