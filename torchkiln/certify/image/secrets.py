"""Searches an image's configuration, its history and each added layer for secrets."""

import json
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchkiln.build.base_images import Base
from torchkiln.certify.faults import Fault, culprits, listed
from torchkiln.certify.image import secret_rules
from torchkiln.certify.waivers import excuse
from torchkiln.engine import Engine
from torchkiln.engine.layers import history, layers
from torchkiln.errors import Failed
from torchkiln.files import write_atomically
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.results import Check, Waiver
from torchkiln.hashing import hash_data, hash_file
from torchkiln.paths import Home

_BLOCK, _OVERLAP = 1 << 23, 1 << 14
_NAMED = re.compile(r"^the (?:variable|label) (\S+)")
_FIX = (
    "Anyone who pulls the image can read it, even if a later step deletes it. Revoke it, and hand "
    "it to a `run` step with `secrets`, which leaves no trace unless the step writes it down."
)


def check_secrets(
    engine: Engine,
    image: str,
    config: ImageConfig,
    base: Base | None,
    given: Mapping[str, str],
    home: Path,
    waivers: Sequence[Waiver] = (),
) -> Check:
    """`given` are the secrets that the build was handed."""
    ours = _in_metadata(config, history(engine, image), given)
    theirs = _in_metadata(base.config, history(engine, base.image), given) if base else {}
    own = {place: secret for place, secret in ours.items() if secret not in theirs.values()}
    known = {f"the secret {name}": value for name, value in given.items()}
    known |= {
        f"a copy of the secret in {place.partition(' holds')[0]}": s for place, s in own.items()
    }
    shared = len(base.config.layers) if base else 0
    if base and config.layers[:shared] != base.config.layers:
        shared = 0
    added = dict(list(enumerate(config.layers))[shared:])
    found = [Fault(text, *_NAMED.findall(text)) for text in own]
    found += _in_layers(engine, image, added, known, home)
    left, excused = excuse("no-secrets", found, waivers)
    if left:
        message = f"{listed(left)}. {_FIX}"
        return Check(name="no-secrets", status="failed", message=message, culprits=culprits(left))
    if excused:
        return Check(name="no-secrets", status="waived", message=excused)
    if ours:
        return Check(
            name="no-secrets", status="inherited", message=f"As in the base: {listed(ours)}."
        )
    message = f"none in the configuration, the history or {len(added)} of its layers"
    return Check(name="no-secrets", status="passed", message=message)


def _in_metadata(config: ImageConfig, steps: list[str], given: Mapping[str, str]) -> dict[str, str]:
    """Each finding, with its secret."""
    runtime = " ".join([*config.entrypoint, *config.runtime.get("Cmd", [])])
    named = {f"the variable {name}": (name, value) for name, value in config.env.items()}
    named |= {f"the label {name}": (name, value) for name, value in config.labels.items()}
    texts = {f"step {number} of the history": text for number, text in enumerate(steps, start=1)}
    texts["the entrypoint or command"] = runtime
    found = {place: list(secret_rules.in_variable(*pair)) for place, pair in named.items()}
    found |= {place: list(secret_rules.in_instruction(text)) for place, text in texts.items()}
    for place, text in (texts | {place: pair[1] for place, pair in named.items()}).items():
        found[place] += [
            (f"the secret {name}", value)
            for name, value in given.items()
            if secret_rules.is_specific(value) and value in text
        ]
    return {f"{place} holds {kind}": s for place, all_ in found.items() for kind, s in all_[:1]}


def _in_layers(
    engine: Engine, image: str, added: Mapping[int, str], known: Mapping[str, str], home: Path
) -> Iterator[Fault]:
    """A layer is read once, so editing a recipe costs the search of that layer alone."""
    by_value = {value: name for name, value in reversed([*known.items()])}
    sought = {
        name: value.encode() for value, name in by_value.items() if secret_rules.is_specific(value)
    }
    rules = [hash_file(Path(secret_rules.__file__)), sorted(by_value.items())]
    kept = {
        n: Home(home).probe_cache / f"{hash_data([layer, rules])}.json"
        for n, layer in added.items()
    }
    unread = {file: number for number, file in kept.items() if not file.exists()}
    try:
        read = {
            n: set(_in_archive(each, sought)) for n, each in layers(engine, image, unread.values())
        }
    except tarfile.TarError as error:
        raise Failed(f"The layers of {image} cannot be read: {error}.", "Test it again.") from None
    for number, found in read.items():  # cache last: a truncated stream may look complete
        write_atomically(kept[number], json.dumps(sorted(found)))
    for number, file in kept.items():
        for each in json.loads(file.read_text()):
            yield Fault(f"in layer {number + 1}, {each}", each.rpartition(" holds ")[0])


def _in_archive(archive: tarfile.TarFile, known: Mapping[str, bytes]) -> Iterator[str]:
    for member in archive:
        path, end = "/" + member.name.removeprefix("./"), b""
        file = archive.extractfile(member) if member.isreg() else None
        while file and (block := file.read(_BLOCK)):
            yield from (
                f"{path} holds {kind}" for kind in secret_rules.in_file(path, end + block, known)
            )
            if b"\0" in block[:1024] and not known:
                break
            end = block[-_OVERLAP:]
