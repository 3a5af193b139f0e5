"""Runs a probe of `torchkiln/inside/` on an image's own Python, and returns its result."""

import base64
import functools
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln import bundled, cache
from torchkiln.engine import Engine
from torchkiln.errors import BadInput, Failed, tail
from torchkiln.formats.image import ImageConfig
from torchkiln.launch.docker.launcher import DockerLauncher
from torchkiln.launch.job import UNKNOWN_USER, Job
from torchkiln.processes import Outcome

_SECONDS = 30 * 60
_NOT_FOUND = 127
_MARKER = "TORCHKILN-PROBE "
# Nothing can be copied into a read-only container, so the modules travel in the command.
_LOADER = f"""
import base64, json, sys, zlib
sys.path = [folder for folder in sys.path if folder]
for name, source in json.loads(zlib.decompress(base64.b64decode(sys.argv.pop(1)))).items():
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
arguments, sys.argv[1:] = sys.argv[1:], []
print("\\n{_MARKER}" + json.dumps(module.main(arguments)))
"""


def probe_command(probe: str, arguments: Sequence[str] = ()) -> list[str]:
    packed = base64.b64encode(zlib.compress(json.dumps(_sources(probe)).encode())).decode()
    return ["python3", "-c", _LOADER, packed, *arguments]


def probe_result(outcome: Outcome, image: str) -> Any:
    _, marker, answer = outcome.output.rpartition(_MARKER)
    if outcome.status == _NOT_FOUND:
        raise BadInput(
            f"{image} lacks `python3` or `timeout` on its PATH.",
            "A base needs Python 3.10 or later, bash and coreutils. "
            "To add to PATH, write `PATH: {prepend: /folder}`.",
            detail=tail(outcome.output, 3),
        )
    if not (outcome.succeeded and marker):
        cause = f"Python fails in {image}, with status {outcome.status}."
        raise Failed(cause, detail=tail(outcome.output, 8))
    return json.loads(answer.partition("\n")[0])


@dataclass(frozen=True)
class CachedRunner:
    """Runs commands in an image, each once per content."""

    engine: Engine
    image: str
    config: ImageConfig
    home: Path

    def run(self, command: Sequence[str], user: str = UNKNOWN_USER) -> Outcome:
        file = cache.entry(self.home, [self.config.content_id, command, user])
        if (output := cache.load(file)) is not None:
            return Outcome(0, output)
        outcome = DockerLauncher(self.engine).run(Job(self.image, command, _SECONDS, user=user))
        if "exec format error" in outcome.output.lower() and not outcome.succeeded:
            raise BadInput(
                f"This engine ({self.engine.platform}) cannot run {self.image}, "
                f"which is for {self.config.platform}.",
                "Use an engine of that platform, or install QEMU emulation for Docker.",
            )
        if outcome.succeeded:
            cache.save(file, outcome.output)
        return outcome

    def ask(self, probe: str, arguments: Sequence[str] = (), user: str = UNKNOWN_USER) -> Any:
        return probe_result(self.run(probe_command(probe, arguments), user), self.image)


@functools.cache
def _sources(probe: str) -> dict[str, str]:
    """What it imports comes first, and the probe itself last."""
    source = (bundled.INSIDE_SCRIPTS / f"{probe}.py").read_text()
    helpers = re.findall(r"^from torchkiln\.inside\.(\w+) import", source, re.MULTILINE)
    earlier = {name: text for helper in helpers for name, text in _sources(helper).items()}
    return {**earlier, f"torchkiln.inside.{probe}": source}
