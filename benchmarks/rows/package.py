"""Adds one small package beside transformers, with torchkiln and with two Dockerfiles."""

import json
import re
from functools import partial
from importlib.metadata import version

from benchmarks.figures import Figure, Target, interleaved
from benchmarks.lab import BASELINES, Lab
from benchmarks.sources import hand_over_sources
from torchkiln.formats.lock import Lock

BESIDE = ["transformers", "accelerate"]
# Each repeat adds another, since a build that has been made before would come from the cache.
SMALL_PACKAGES = ["humanize", "tabulate", "termcolor", "toolz", "cachetools", "decorator", "einops"]


def add_one(lab: Lab, repeats: int) -> list[Figure]:
    root, name = lab.workspace("package"), lab.name("package")
    image, context = root / "images" / name, root / "by-hand"
    image.mkdir()

    def wanted(repeat: int) -> list[str]:
        return [*BESIDE, *SMALL_PACKAGES[: repeat + 1]]

    def ours(repeat: int) -> float:
        # The variable keeps the layers of an earlier benchmark from being used.
        steps = [{"env": {"BENCHMARK": lab.prefix}}, {"pip": wanted(repeat)}]
        spec = {"base": "cpu", "certify": "cpu", "steps": steps}
        (image / "image.yaml").write_text(json.dumps(spec))
        return lab.build(root, "lock", "build").seconds

    ours(-1)
    lock = Lock.parse((image / "default.lock.json").read_bytes(), name)
    names = [package.name for section in lock.sections for package in section.added]
    options = hand_over_sources(lab.run.services.settings, [*names, *SMALL_PACKAGES, "uv"], context)
    dockerfile = (root / "build" / name / "default/Dockerfile").read_text()
    base = re.findall(r"^FROM (\S+)", dockerfile, re.MULTILINE)[0]
    options += [f"--build-arg=BASE={base}", f"--build-arg=UV_VERSION={version('uv')}"]
    if network := lab.run.services.settings.build_network or (not lab.engine.has_bridge and "host"):
        options.append(f"--network={network}")

    def by_hand(tool: str, repeat: int) -> float:
        (context / "requirements.txt").write_text("\n".join([f"# {lab.prefix}", *wanted(repeat)]))
        command = [lab.docker_env["DOCKER"], "build", f"--file={BASELINES}/{tool}.Dockerfile"]
        command += [f"--tag=torchkiln/{name}:{tool}{repeat}", *options, "."]
        return lab.observe(command, context, lab.docker_env).seconds

    by_hand("uv", -1)  # Fills its cache. pip's Dockerfile has none to fill.
    kiln, pip, uv = interleaved(repeats, ours, partial(by_hand, "pip"), partial(by_hand, "uv"))
    work = "Add one small package: `invoke lock build`"
    return [
        Figure(work, "s", kiln, Target("times less", 3), "pip", pip),
        Figure("The same", "s", kiln, Target("times less", 1), "uv with a cache", uv),
    ]
