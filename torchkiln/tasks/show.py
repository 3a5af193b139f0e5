"""The `show` task: says on one screen what a published image is. It pulls no layer."""

from dataclasses import asdict, dataclass
from itertools import dropwhile, islice

from torchkiln import terminal
from torchkiln.errors import Refused
from torchkiln.formats.withdrawal import Withdrawal
from torchkiln.gpu.stack import stack_of_release
from torchkiln.releases.diff import (
    MetricChange,
    PackageChanges,
    Pairs,
    Snapshot,
    changed_metrics,
    changed_packages,
    describe_change,
)
from torchkiln.releases.found import Verified
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.verify import require_images
from torchkiln.run.keys import public_key
from torchkiln.run.references import locate
from torchkiln.run.repositories import image_for_platform
from torchkiln.run.run import Run
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import JSON, KEY, PLATFORM, REF

_DESCRIPTION = "org.opencontainers.image.description"
_MAX_RELEASES = 50
_MAX_NAMES, _MAX_METRICS = 20, 8
_LABEL_WIDTH = 11


@dataclass(frozen=True)
class Summary:
    """What `--json` prints."""

    reference: str
    release: str | None
    description: str
    platform: str
    base: str
    created: str
    download_bytes: int
    level: str
    hardware: str
    authenticated: bool
    withdrawn: str | None
    """`revoked` or `held`."""
    reason: str | None
    unread_ancestors: list[str]
    """The images that it is built on, and whose revocations could not be read."""
    versions: dict[str, str]
    asked: dict[str, str] | None
    """None for a release whose certificate does not say which packages were asked for."""
    added: dict[str, str]
    packages: dict[str, str]
    apt: dict[str, str]
    waivers: list[str]
    metrics: dict[str, MetricChange]
    previous: str | None
    changed: Pairs


@kiln_task(
    ref=REF,
    packages="List all of its Python and apt packages.",
    key=KEY,
    platform=PLATFORM,
    json=JSON,
)
def show(
    run: Run,
    ref: str,
    packages: bool = False,
    key: str | None = None,
    platform: str = "",
    json: bool = False,
) -> None:
    store, reference = locate(run.services, ref)
    state = RepositoryState(store, public_key(run.services, key))
    image = image_for_platform(run.services, reference, require_images(store, reference), platform)
    state.find_unlisted_certificates(image.manifest.digest)
    try:
        verified = state.examine(reference, image)
    except Refused:  # That it was revoked matters more than what is wrong with its certificate.
        state.require_not_revoked(ref, image.manifest.digest, image.config, state.content_of(image))
        raise
    withdrawal, unread = _withdrawal(state, verified), state.unread_ancestors(image.config)
    summary = _summary(verified, _previous(state, verified), withdrawal, sorted(unread))
    if json:
        terminal.show_json(asdict(summary))
        return
    _show(summary)
    if packages:
        for title, versions in (("Python", summary.packages), ("apt", summary.apt)):
            terminal.show_table(f"{title} packages", ["Name", "Version"], sorted(versions.items()))


def _withdrawal(state: RepositoryState, release: Verified) -> Withdrawal | None:
    image, content = release.image, release.content
    stored = state.revocation_of(image.manifest.digest, content)
    revoked = stored.record if stored else state.inherited_revocation(image.config, content)
    return revoked or release.held


def _previous(state: RepositoryState, release: Verified) -> Verified | None:
    """The last good release before this one."""
    variant, digest = release.certificate.variant, release.image.manifest.digest
    ranked = dropwhile(
        lambda each: not each.image or each.image.manifest.digest != digest, state.ranked(variant)
    )
    earlier = map(state.judge, islice(ranked, 1, _MAX_RELEASES))
    return next((each.verified for each in earlier if each.is_good), None)


def _summary(
    release: Verified, previous: Verified | None, withdrawal: Withdrawal | None, unread: list[str]
) -> Summary:
    certificate, config, packages = release.certificate, release.image.config, release.packages
    now = Snapshot.of_release(release)
    before = Snapshot.of_release(previous) if previous else Snapshot({}, now.packages)
    base = packages.base if packages else {}
    asked = packages.asked if packages else None
    return Summary(
        reference=str(release.reference),
        release=now.release,
        description=config.labels.get(_DESCRIPTION, ""),
        platform=config.platform,
        base=certificate.base.partition("@")[0],
        created=config.created[:10],
        download_bytes=release.image.download_bytes,
        level=certificate.level,
        hardware=str(certificate.hardware),
        authenticated=release.authenticated,
        withdrawn=withdrawal.kind if withdrawal else None,
        reason=withdrawal.reason if withdrawal else None,
        unread_ancestors=unread,
        versions=certificate.versions | stack_of_release(certificate, config),
        asked=None if asked is None else {n: v for n, v in now.packages.items() if n in asked},
        added={
            name: version for name, version in now.packages.items() if base.get(name) != version
        },
        packages=now.packages,
        apt=packages.apt if packages else {},
        waivers=[f"{waiver.scope}: {waiver.reason}" for waiver in certificate.waivers],
        metrics={n: m for n, m in changed_metrics(before, now).items() if m.after is not None},
        previous=before.release,
        changed=PackageChanges.between(before, now).asked | changed_packages(before, now),
    )


def _show(summary: Summary) -> None:
    terminal.show(summary.reference)
    if summary.withdrawn:
        verdict = "Do not use it" if summary.withdrawn == "revoked" else "It was rolled back from"
        terminal.show(f"{summary.withdrawn.upper()}. {verdict}: {summary.reason}")
    signed = "signed by the given key" if summary.authenticated else "not authenticated"
    named, versions = summary.added if summary.asked is None else summary.asked, summary.versions
    cuda = "none"
    if "cuda" in versions:
        cuda = f"{versions['cuda']}; driver {versions.get('least_driver', 'unknown')} or later"
    changes = [
        f"{n} {old or 'none'} -> {new or 'none'}" for n, (old, new) in summary.changed.items()
    ]
    metrics = [_metric(name, each) for name, each in summary.metrics.items()]
    status = "not withdrawn"
    if unread := ", ".join(summary.unread_ancestors):
        status = f"unknown: it is built on {unread}, whose revocations could not be read"
    rows = {
        "For": [" ".join(summary.description.split())],
        "Release": [f"{summary.release}, built on {summary.created} from {summary.base}"],
        "Status": [] if summary.withdrawn else [status],
        "Certified": [f"at `{summary.level}` on {summary.hardware}; {signed}"],
        "Waived": summary.waivers,
        "torch": [summary.packages.get("torch") or versions.get("torch", "none")],
        "CUDA": [cuda],
        "Python": [versions.get("python", "")],
        "Adds" if summary.asked is None else "Asked for": [
            _some([f"{name} {version}" for name, version in named.items()], _MAX_NAMES)
        ],
        "Size": [
            f"{terminal.megabytes(summary.download_bytes)} to pull, for {summary.platform}; "
            f"{len(summary.packages)} Python packages"
        ],
        "Metrics": [*metrics[:_MAX_METRICS], *_more(len(metrics) - _MAX_METRICS)],
        "Changed": [f"since {summary.previous}:", _some(changes, _MAX_NAMES // 2) or "no package"]
        if summary.previous
        else ["there is no earlier release"],
    }
    for label, lines in rows.items():
        for index, line in enumerate(filter(None, lines)):
            terminal.show(f"{'' if index else label:{_LABEL_WIDTH}}{line}")


def _metric(name: str, metric: MetricChange) -> str:
    since = f" ({describe_change(metric)})" if metric.comparable else ""
    return f"{name} {terminal.number(metric.after or 0)}{since}"


def _some(names: list[str], most: int) -> str:
    return ", ".join([*names[:most], *_more(len(names) - most)])


def _more(count: int) -> list[str]:
    return [f"and {count} more"] if count > 0 else []
