"""The tasks that only read, beside the last release: how soon they answer, and on 500 releases."""

import itertools
import json
import time
from collections.abc import Sequence
from datetime import date, timedelta

from benchmarks.figures import Figure, Target, interleaved
from benchmarks.lab import RELEASE_NAME, SHIPPED, Lab, Observed
from benchmarks.rows.scale import DELAY_SECONDS, PACKAGES, require_count
from tests.support.proxy import proxy_before
from tests.support.shelf import shelve
from torchkiln.errors import Failed

RELEASES = 500
_RELEASES_PER_VARIANT = 25
_FIRST_DAY = date(2025, 1, 1)
_HALF, _FIFTH = Target("times less", 2), Target("times less", 5)


def start(lab: Lab, repeats: int) -> list[Figure]:
    root, env = lab.workspace("start"), {"TORCHKILN_REGISTRY": lab.registry}
    for image in SHIPPED:
        lab.copy_image(image, root, lab.name(image), lab.name(SHIPPED[0]), lab.release.folder)
    name = lab.name(SHIPPED[0])
    for days in range(3):
        shelve(lab.repository(name), "cpu", _FIRST_DAY + timedelta(days), python=PACKAGES)

    def measure(work: str, words: Sequence[str], theirs: Sequence[str] = ()) -> Figure:
        ours, baseline = interleaved(
            repeats,
            lambda _: lab.torchkiln(lab.checkout, root, *words, env=env).seconds,
            lambda _: lab.torchkiln(lab.release, root, *(theirs or words), env=env).seconds,
        )
        against = f"{RELEASE_NAME}'s `{theirs[0]}`" if theirs else RELEASE_NAME
        return Figure(f"`{work}`", "s", ours, _HALF, against, baseline)

    verify = ["verify", f"{name}:cpu"]
    return [
        measure("--help", ["--help"]),
        measure("verify --help", ["verify", "--help"]),
        measure("status", ["status"]),
        measure("show", ["show", f"{name}:cpu"], verify),  # The release has no `show`.
        measure("verify", verify),
        measure("pick", ["pick", "--gpu=none", "--platform=linux/amd64", f"--image={name}"]),
    ]


def catalog(lab: Lab, repeats: int) -> list[Figure]:
    repository = lab.repository("catalog")
    for number in range(RELEASES):
        variant, days = divmod(number, _RELEASES_PER_VARIANT)
        # Only a variant's oldest release is for arm64, so a pick for that reads them all.
        arch, day = "amd64" if days else "arm64", _FIRST_DAY + timedelta(days)
        shelve(repository, f"v{variant}", day, python=PACKAGES, arch=arch)
    host, path = repository.reference.host, repository.reference.repository
    figures = _read(lab, f"{host}/{path}", "near", repeats)
    with proxy_before(host, lambda request: time.sleep(DELAY_SECONDS)) as proxy:
        # Here the release takes minutes.
        return figures + _read(lab, f"{proxy.host}/{path}", "far", repeats=1)


def _read(lab: Lab, image: str, place: str, repeats: int) -> list[Figure]:
    root, homes = lab.workspace(f"catalog-{place}"), map(str, itertools.count())
    where = f", {DELAY_SECONDS * 1000:.0f} ms away" if place == "far" else ""

    def measure(work: str, *words: str) -> list[Figure]:
        words = (*words, "--json", f"--image={image}")

        def twice(_: int) -> list[Observed]:
            env = {"TORCHKILN_HOME": str(root / next(homes))}
            return [lab.torchkiln(lab.checkout, root, *words, env=env) for _ in range(2)]

        ours, theirs = interleaved(
            repeats, twice, lambda _: [lab.torchkiln(lab.release, root, *words)]
        )
        if len({_answer(each) for runs in (*ours, *theirs) for each in runs}) > 1:
            raise Failed(f"`{words[0]}` answers otherwise than {RELEASE_NAME}'s.")
        first, again = ([runs[index].seconds for runs in ours] for index in range(2))
        baseline, peaks = [runs[0].seconds for runs in theirs], [runs[0].peak_mb for runs in ours]
        return [
            Figure(f"{work}{where}", "s", first, _FIFTH, RELEASE_NAME, baseline),
            Figure("The same again", "s", again, _FIFTH, RELEASE_NAME, baseline),
            Figure("Its peak memory", "MB", peaks, Target("under", 200)),
        ]

    pick = "pick", "--gpu=none"
    return [
        *measure(f"`catalog` of {RELEASES} releases", "catalog"),
        *measure("`pick`, when the newest fit", *pick, "--platform=linux/amd64"),
        *measure("`pick`, when only the oldest fit", *pick, "--platform=linux/arm64"),
    ]


def _answer(observed: Observed) -> tuple[str, ...]:
    """The release that was picked, or all that were listed as certified."""
    data = json.loads(observed.output)
    if isinstance(data, dict):
        return (data["reference"],)
    certified = sorted(each["reference"] for each in data if each["state"] == "certified")
    require_count(len(certified), RELEASES, "releases")
    return tuple(certified)
