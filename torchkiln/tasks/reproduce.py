"""The `reproduce` task: builds a release again with no cache, and compares the two."""

import hashlib
import tarfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from difflib import SequenceMatcher
from itertools import zip_longest

from torchkiln import terminal
from torchkiln.build.base_images import Base, provide_base
from torchkiln.build.builder import Builder
from torchkiln.build.inputs import inputs_hash
from torchkiln.build.labels import BASE_DIGEST
from torchkiln.build.plan import Plan
from torchkiln.engine import Engine
from torchkiln.engine.layers import layers
from torchkiln.errors import BadInput, Failed
from torchkiln.pipeline.lock import Locker, ensure_locks
from torchkiln.releases.found import Verified
from torchkiln.run.found_image import FoundImage, in_engine
from torchkiln.run.layer_cache import fetch_base
from torchkiln.run.references import is_in_a_folder
from torchkiln.run.repositories import verify_reference
from torchkiln.run.run import Run
from torchkiln.run.stored_locks import plan_of
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import JSON

_FILES_SHOWN = 20
LayerFiles = Mapping[str, Mapping[str, object]]
"""The attributes of each file in a layer, by its path."""


@dataclass(frozen=True)
class ComparedLayer:
    step: str
    release: str | None
    rebuild: str | None
    files: dict[str, str]
    """How each file differs, by its path."""

    @property
    def is_same(self) -> bool:
        return self.release == self.rebuild


@dataclass(frozen=True)
class Reproduction:
    reference: str
    same_inputs: bool
    same_base: bool
    layers: list[ComparedLayer]
    """The layers above the base."""

    @property
    def is_reproduced(self) -> bool:
        return self.same_inputs and all(layer.is_same for layer in self.layers)


@kiln_task(ref="A published tag or digest. IMAGE:TAG is in the workspace's registry.", json=JSON)
def reproduce(run: Run, ref: str, json: bool = False) -> None:

    found = _reproduce(run, ref)
    if json:
        terminal.show_json(asdict(found) | {"reproduced": found.is_reproduced})
    else:
        _show(found)
    if differing := [layer for layer in found.layers if not layer.is_same]:
        raise Failed(
            f"{len(differing)} of {len(found.layers)} layers differ. "
            f"The first is that of {differing[0].step}.",
            "docs/reference/builds.md lists what can differ between two builds, with each fix.",
        )
    if not found.same_inputs:
        fix = "Its base, variables or labels differ: see `torchkiln diff`."
        raise Failed("The layers are the same, but the release has other inputs.", fix)


def _show(found: Reproduction) -> None:
    rows = [["the base", "same" if found.same_base else "differs; not compared"]]
    for layer in found.layers:
        unlike = f"{len(layer.files)} files differ" if layer.files else "packed differently"
        rows.append([layer.step, "same" if layer.is_same else unlike])
    terminal.show_table(found.reference, ["Layer", "In the rebuild"], rows)
    for layer in (each for each in found.layers if each.files):
        files = [list(row) for row in layer.files.items()]
        more = f", the first {_FILES_SHOWN}; --json has all" if files[_FILES_SHOWN:] else ""
        terminal.show_table(f"{layer.step}{more}", ["File", "Difference"], files[:_FILES_SHOWN])
    if found.is_reproduced:
        terminal.show(f"All {len(found.layers)} added layers are the same, bit for bit.")


def _reproduce(run: Run, text: str) -> Reproduction:
    services, site = run.services, run.services.site
    if is_in_a_folder(text):
        raise BadInput(f"{text} is in a folder.", "Copy it to a registry with `torchkiln mirror`.")
    release = verify_reference(services, text, platform=site.engine.platform)
    [variant] = run.workspace.select(f"{release.certificate.image}:{release.certificate.variant}")
    locks = ensure_locks(Locker(services, fetch_base, is_frozen=True), variant)
    plan = plan_of(variant, locks, services.settings.fleet)
    inputs, config = inputs_hash(plan), release.image.config
    if not (same_inputs := config.inputs == inputs):
        terminal.warn(_other_inputs(release))
    fetch_base(services, variant, locks[0].base)
    base = provide_base(site, variant, locks[0].base)
    tag = f"torchkiln/{variant.image}:reproduced-{uuid.uuid4().hex[:8]}"
    try:
        with terminal.progress(f"Building {variant} again") as report:
            Builder(site, report, use_cache=False).build_image(plan, tag, inputs, "reproduce")
        rebuilt = site.engine.config(tag)
        assert rebuilt, "the build succeeded"
        compared = _compare(site.engine, release, Base(tag, rebuilt), base, plan)
    finally:
        site.engine.untag(tag)
    same_base = config.labels.get(BASE_DIGEST) == locks[0].base.digest and config.is_built_on(
        base.config
    )
    return Reproduction(str(release.reference), same_inputs, same_base, compared)


def _other_inputs(release: Verified) -> str:
    commit = release.image.config.labels.get("org.opencontainers.image.revision")
    inputs = f"commit {commit[:12]}" if commit else "the files"
    return (
        "The workspace, or this version of torchkiln, is not what the release was built from. "
        f"For a fair comparison, use {inputs} and the torchkiln that built it."
    )


def _compare(
    engine: Engine, release: Verified, rebuilt: Base, base: Base, plan: Plan
) -> list[ComparedLayer]:
    config, start = release.image.config, len(base.config.layers)
    ours = rebuilt.config.layers[start:]
    # A base that is built on each machine has other layers there.
    their_start = (
        start if config.is_built_on(base.config) else max(0, len(config.layers) - len(ours))
    )
    theirs = config.layers[their_start:]
    pairs = pair_layers(theirs, ours)
    unlike = [(a, b) for a, b in pairs if a is None or b is None or theirs[a] != ours[b]]
    before: dict[int | None, LayerFiles] = {}
    if numbers := [a for a, _ in unlike if a is not None]:
        name, was_there = str(release.reference), engine.config(str(release.reference))
        try:
            in_engine(engine, FoundImage(name, config, release.reference))
            before = _listings(engine, name, their_start, numbers)
        finally:
            if not was_there:
                engine.untag(name)
    after = _listings(engine, rebuilt.image, start, [b for _, b in unlike if b is not None])
    titles = dict(enumerate(plan.layer_titles))
    return [
        ComparedLayer(
            "a step that is gone" if b is None else titles.get(b, "the working directory"),
            None if a is None else theirs[a],
            None if b is None else ours[b],
            dict(_differences(before.get(a, {}), after.get(b, {}))),
        )
        for a, b in pairs
    ]


def _listings(
    engine: Engine, image: str, start: int, wanted: list[int]
) -> dict[int | None, LayerFiles]:
    archives = layers(engine, image, [start + number for number in wanted], bytecode=True)
    return {number - start: _list_files(archive) for number, archive in archives}


def pair_layers(one: Sequence[str], other: Sequence[str]) -> list[tuple[int | None, int | None]]:
    """The positions of the layers to compare, in pairs.

    Equal layers are paired first, so that an extra layer shifts no other.
    """
    blocks = SequenceMatcher(None, one, other, autojunk=False).get_opcodes()
    return [pair for _, a, b, c, d in blocks for pair in zip_longest(range(a, b), range(c, d))]


def _list_files(layer: tarfile.TarFile) -> LayerFiles:
    listing: dict[str, dict[str, object]] = {}
    for member in (each for each in layer if each.name != "."):
        file = layer.extractfile(member) if member.isreg() else None
        listing["/" + member.name.removeprefix("./")] = {
            "content": hashlib.file_digest(file, "sha256").hexdigest()[:12] if file else None,  # type: ignore[call-overload]
            "type": member.type.decode(),
            "link": member.linkname,
            "mode": f"{member.mode:o}",
            "owner": f"{member.uid}:{member.gid}",
            "time": f"{datetime.fromtimestamp(member.mtime, UTC):%Y-%m-%d %H:%M:%S}",
        }
    return listing


def _differences(release: LayerFiles, rebuild: LayerFiles) -> Iterator[tuple[str, str]]:
    """Each path that differs, and how. Those that differ only in their time come last."""
    found = []
    for path in sorted({*release, *rebuild}):
        if path not in release or path not in rebuild:
            found.append((path, f"only in the {'release' if path in release else 'rebuild'}"))
        elif keys := [key for key, value in release[path].items() if value != rebuild[path][key]]:
            changes = (f"{key} {release[path][key]}, now {rebuild[path][key]}" for key in keys)
            found.append((path, "; ".join(changes)))
    yield from sorted(found, key=lambda each: each[1].startswith("time"))
