"""Searches an image's configuration, its history and each added layer for secrets."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torchkiln.build.base_images import Base
from torchkiln.build.site import is_set
from torchkiln.certify.faults import Fault, described, listed
from torchkiln.certify.image import secret_rules
from torchkiln.certify.image.added_layers import Layer
from torchkiln.certify.waivers import check_of, excuse
from torchkiln.engine import Engine
from torchkiln.engine.layers import history
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.results import Check, Results, Waiver

_NAMED = re.compile(r"^the (?:variable|label) (\S+)")
_FIX = (
    "Anyone who pulls the image can read it, even if a later step deletes it. Revoke it, and hand "
    "it to a `run` step with `secrets`, which leaves no trace unless the step writes it down. "
    "A `copy` step leaves out the files that .gitignore or .dockerignore lists."
)
_UNREAD = (
    "So not all of it was searched for secrets. Copy its files unpacked, or waive it if you know "
    "what it holds."
)


@dataclass(frozen=True)
class SecretSearch:
    engine: Engine
    image: str
    config: ImageConfig
    base: Base | None
    given: Mapping[str, str]
    """The secrets that the build was handed."""
    unset: Sequence[str] = ()
    """The names of the build's other secrets, whose values this run does not have."""

    @property
    def sought(self) -> dict[str, str]:
        """The values to look for in the layers, by name."""
        known = {f"the secret {name}": value for name, value in self.given.items()}
        for place, secret in self._own.items():
            known[f"a copy of the secret in {place.partition(' holds')[0]}"] = secret
        by_value = {value: name for name, value in reversed(known.items())}
        return {name: value for value, name in by_value.items() if secret_rules.is_specific(value)}

    def check(self, layers: Mapping[int, Layer], waivers: Sequence[Waiver]) -> Check:
        check = self._findings(layers, waivers)
        usual = [name for name, value in self.given.items() if not secret_rules.is_specific(value)]
        reasons = dict.fromkeys(self.unset, "is not set") | dict.fromkeys(usual, "is too short")
        notes = [f"Not searched for {name}, which {why}." for name, why in reasons.items()]
        unread, _ = excuse(check.name, _unread_archives(layers), waivers)
        if unread and check.status != "warning":  # the message is about other findings
            notes.append(str(described(unread, _UNREAD)))
        figures = {"unset": " ".join(self.unset)} if self.unset else {}
        message = "\n".join([check.message, *notes])
        return check.model_copy(update={"message": message, "figures": figures})

    def _findings(self, layers: Mapping[int, Layer], waivers: Sequence[Waiver]) -> Check:
        found = [Fault(text, *_NAMED.findall(text)) for text in self._own]
        found += [
            Fault(f"in layer {number + 1}, {each}", *_names(each.rpartition(" holds ")[0]))
            for number, layer in layers.items()
            for each in layer.secrets
        ]
        found += _unread_archives(layers)
        if found:
            return check_of("no-secrets", found, waivers, _FIX)
        if self._all:
            message = f"As in the base: {listed(self._all)}."
            return Check(name="no-secrets", status="inherited", message=message)
        message = f"none in the configuration, the history or {len(layers)} of its layers"
        return Check(name="no-secrets", status="passed", message=message)

    @cached_property
    def _all(self) -> dict[str, str]:
        return _in_metadata(self.config, history(self.engine, self.image), self.given)

    @cached_property
    def _own(self) -> dict[str, str]:
        base, engine = self.base, self.engine
        theirs = _in_metadata(base.config, history(engine, base.image), self.given) if base else {}
        return {place: each for place, each in self._all.items() if each not in theirs.values()}


def has_secret_in_metadata(engine: Engine, base: Base) -> bool:
    return bool(_in_metadata(base.config, history(engine, base.image), {}))


def needs_new_search(results: Results) -> bool:
    """Whether a secret that was unset during the last search is set now."""
    searches = (check for check in results.checks if check.name == "no-secrets")
    unset = (name for check in searches for name in str(check.figures.get("unset", "")).split())
    return any(map(is_set, unset))


def _unread_archives(layers: Mapping[int, Layer]) -> list[Fault]:
    return [
        Fault(f"{file} {why}", *_names(file), fix=_UNREAD, is_warning=True)
        for layer in layers.values()
        for file, why in layer.unread.items()
    ]


def _names(file: str) -> list[str]:
    """The names by which a waiver can match a file: its path, and that of its archive."""
    return [file, file.partition(secret_rules.INSIDE)[0]]


def _in_metadata(config: ImageConfig, steps: list[str], given: Mapping[str, str]) -> dict[str, str]:
    """The secrets in an image's configuration and history, by the text of each finding."""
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
