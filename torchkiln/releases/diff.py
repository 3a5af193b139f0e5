"""What differs between two images, whether they are locks, builds or releases."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from torchkiln.certify.metric_gates import change
from torchkiln.certify.metrics import measured_in
from torchkiln.formats.checks import SPEED_RECIPE
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.lock import Lock
from torchkiln.formats.results import Check, Packages, Results
from torchkiln.gpu.compatibility import native_driver
from torchkiln.gpu.stack import Stack, stack_of_lock, stack_of_release
from torchkiln.releases.found import Verified
from torchkiln.releases.tags import release_tag
from torchkiln.terminal import megabytes, number

DETAILS = {
    "apt": "apt packages that differ",
    "variables": "Variables that differ",
    "layers": "Size by layer",
    "sizes": "Packages whose size differs",
    "speeds": "Measured speeds",
}
_SHOWN_WHOLE = ("layers", "speeds")
Pairs = dict[str, tuple[str | None, str | None]]


@dataclass(frozen=True)
class Snapshot:
    facts: dict[str, str | None]
    packages: dict[str, str]
    details: dict[str, dict[str, str]] = field(default_factory=dict)
    """The tables of details, by the keys of `DETAILS`. A lock alone has none."""
    asked: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The packages that the spec asks for, each with those that it is known to need."""
    checks: Sequence[Check] = ()
    """The checks of its recipes and workloads, the latest first."""
    release: str | None = None

    def with_image(
        self, config: ImageConfig, packages: Packages | None, results: list[Results]
    ) -> Self:
        variables = {name: text for name, text in config.env.items() if name != "TORCHKILN_INPUTS"}
        details = {"variables": variables, "speeds": _speeds(results)}
        if packages:
            details["apt"] = packages.apt
            details["layers"] = {
                each.title: megabytes(each.bytes) for each in packages.layers or ()
            }
            details["sizes"] = {name: megabytes(size) for name, size in packages.sizes.items()}
        return replace(
            self,
            details={key: table for key, table in details.items() if table},
            asked=(packages and packages.asked) or self.asked,
            checks=measured_in(results),
        )

    @classmethod
    def of_lock(cls, lock: Lock, built: Stack | None = None, size: int = 0) -> Self:
        """The snapshot of a lock. `built` is the GPU stack of its image, if that is built."""
        base = lock.base
        sizes = {"size on disk": size, "base's download size": base.download_bytes}
        stack = stack_of_lock(lock) if built is None else built
        base_name = f"{base.reference} ({base.digest[:19]})"
        facts = _facts(base_name, base.platform, base.python, stack, sizes)
        named = (name for section in lock.sections for name in section.named)
        return cls(facts, lock.packages, asked=dict.fromkeys(named, ()))

    @classmethod
    def of_release(cls, release: Verified) -> Self:
        certificate, packages = release.certificate, release.certificate.packages
        reference, _, digest = certificate.base.partition("@")
        facts = _facts(
            f"{reference} ({digest[:19]})",
            certificate.platform,
            certificate.versions.get("python"),
            stack_of_release(certificate, release.image.config),
            {"download size": release.image.download_bytes},
        )
        config, python = release.image.config, packages.python if packages else {}
        tag = release_tag(certificate.variant, config, release.image.manifest.digest)
        own = cls(facts | {"level": certificate.level}, python, release=tag)
        return own.with_image(config, release.packages, certificate.results)


def paired(before: Mapping[str, str | None], after: Mapping[str, str | None]) -> Pairs:
    pairs = {name: (before.get(name), after.get(name)) for name in {**before, **after}}
    return {name: pair for name, pair in pairs.items() if any(pair)}


def changed_packages(before: Snapshot, after: Snapshot) -> Pairs:
    pairs = paired(before.packages, after.packages)
    return {name: pair for name, pair in sorted(pairs.items()) if pair[0] != pair[1]}


@dataclass(frozen=True)
class PackageChanges:
    """The packages that differ, by why the image has them."""

    asked: Pairs
    brought_in: dict[str, Pairs]
    """The packages that others need, under the names of those that were asked for."""
    others: Pairs

    @classmethod
    def between(cls, before: Snapshot, after: Snapshot) -> Self:
        changed, asked = changed_packages(before, after), sorted({*before.asked, *after.asked})
        brought_in: dict[str, Pairs] = {}
        others = {}
        for name in (name for name in changed if name not in asked):
            needing = [
                each
                for each in asked
                if name in (*before.asked.get(each, ()), *after.asked.get(each, ()))
            ]
            # A package that has itself changed is the likelier reason.
            if reasons := [each for each in needing if each in changed] or needing:
                brought_in.setdefault(", ".join(reasons), {})[name] = changed[name]
            else:
                others[name] = changed[name]
        direct = {name: pair for name, pair in changed.items() if name in asked}
        return cls(direct, dict(sorted(brought_in.items())), others)


@dataclass(frozen=True)
class MetricChange:
    before: float | None
    after: float | None
    comparable: bool
    """Whether both are from the same work on the same hardware."""
    recorded: float | None = None
    """The earlier certificate's value, if `before` was measured anew for other work or hardware."""


def describe_change(metric: MetricChange) -> str:
    if metric.before is None or metric.after is None:
        return ""
    if not metric.comparable:
        return "other work or hardware"
    share = change(metric.before, metric.after)
    if metric.recorded is None:
        return share
    return f"{share}; it was {number(metric.recorded)} with the earlier work or hardware"


def changed_metrics(before: Snapshot, after: Snapshot) -> dict[str, MetricChange]:
    """Each metric on both sides. Where `after` was tested against `before`, what it saw counts."""
    old, new = _metrics(before), _metrics(after)
    found = {}
    for key in {**new, **old}:
        pairs = [(one, other) for one in old.get(key, [None]) for other in new.get(key, [None])]
        alike = [(one, other) for one, other in pairs if one and other and one[0] == other[0]]
        one, other = (alike or pairs)[0]
        found[key] = MetricChange(one and one[1], other and other[1], bool(alike))
    for row in (row for check in after.checks for row in check.comparisons or ()):
        if row.release == before.release:
            stored = found.get(key := metric_name(row.metric, row.device))
            recorded = stored.before if stored and not stored.comparable else None
            found[key] = MetricChange(row.before, row.value, True, recorded)
    return dict(sorted(found.items(), key=lambda pair: pair[0].startswith(f"{SPEED_RECIPE}.")))


def metric_name(metric: str, device: str | None) -> str:
    return f"{metric} on GPUs" if device == "cuda" else metric


def _metrics(side: Snapshot) -> dict[str, list[tuple[str | None, float] | None]]:
    """The setup and the median of each run of each metric."""
    found: dict[str, list[tuple[str | None, float] | None]] = {}
    for check in side.checks:
        for name, measured in (check.metrics or {}).items():
            if measured.samples:
                runs = found.setdefault(metric_name(f"{check.name}.{name}", check.device), [])
                runs.append((check.setup, statistics.median(measured.samples)))
    return found


def compared_details(before: Snapshot, after: Snapshot) -> dict[str, Pairs]:
    """Compare the tables that both sides have. One that a side lacks is unknown, not empty."""
    return {
        key: {
            name: pair
            for name, pair in paired(before.details[key], after.details[key]).items()
            if key in _SHOWN_WHOLE or pair[0] != pair[1]
        }
        for key in DETAILS
        if key in before.details and key in after.details
    }


def _speeds(results: list[Results]) -> dict[str, str]:
    """The median speeds, each named with its hardware so that only like is compared with like."""
    return {
        f"{name} on {each.hardware}": number(statistics.median(samples))
        for each in results
        for check in each.checks
        for name, series in check.series.items()
        if check.name == SPEED_RECIPE and (samples := [sample for sample in series if sample])
    }


def _facts(
    base: str,
    platform: str,
    python: str | None,
    stack: dict[str, str],
    sizes: Mapping[str, int | None],
) -> dict[str, str | None]:
    return {
        "base": base,
        "platform": platform,
        "Python": python,
        "CUDA": stack.get("cuda"),
        "cuDNN": stack.get("cudnn"),
        "NCCL": stack.get("nccl"),
        "least driver": stack.get("least_driver"),
        "least driver, natively": str(native_driver(stack) or "") or None,
        "architectures": stack.get("architectures"),
        **{name: f"{size / 1e6:,.0f} MB" for name, size in sizes.items() if size},
    }
