"""catalog, pick and report --ref: a real registry, no workspace and no engine."""

import json
import os
import subprocess
import sys
import threading
from datetime import date, timedelta

import pytest

from tests.support.keys import offline_signing
from tests.support.proxy import behind, proxy_before
from tests.support.repositories import withdraw
from tests.support.shelf import shelve
from tests.support.workspace import PROGRAMS
from torchkiln.errors import Unavailable
from torchkiln.registry import connection
from torchkiln.releases.state import RepositoryState
from torchkiln.releases.tags import withdrawal_tag
from torchkiln.signing.cosign import SigningKey


def ngc(cuda, driver, architectures):
    return {
        "CUDA_VERSION": cuda,
        "CUDA_DRIVER_VERSION": driver,
        "TORCH_CUDA_ARCH_LIST": architectures,
    }


OLD = ngc("12.3.2.001", "545.23.08", "7.0 7.5 8.0 8.6 9.0+PTX")
NEW = ngc("13.4.3.001", "615.71.09", "7.5 8.0 8.6 9.0 10.0 12.0+PTX")


@pytest.fixture(scope="module")
def shop(new_kiln, repository_of):
    kiln = new_kiln()
    kiln.env["DOCKER_HOST"] = "unix:///nowhere"
    nlp, tools = repository_of(kiln, "nlp"), repository_of(kiln, "tools")
    kiln.digests = digests = {
        "older": shelve(nlp, "24.02", "2026-01-01", env=OLD, gpus=1, python={"urllib3": "1.26.18"}),
        "old": shelve(nlp, "24.02", "2026-09-01", env=OLD, gpus=2, python={"urllib3": "2.5.0"}),
        "new": shelve(nlp, "26.10", "2026-05-01", env=NEW, gpus=1, apt={"git": "1:2.39.2-1.1"}),
        "held": shelve(nlp, "26.10", "2026-06-01", env=NEW, gpus=1),
        "revoked": shelve(nlp, "26.10", "2026-07-01", env=NEW, gpus=1, python={"urllib3": "1.0"}),
        "arm": shelve(nlp, "26.10-arm", "2026-05-01", env=NEW, gpus=1, arch="arm64"),
        "cpu": shelve(tools, "cpu", "2026-02-01"),
    }
    withdraw(nlp, "held", digests["held"], "slower")
    withdraw(nlp, "revoked", digests["revoked"], "leaks a token")
    nlp.put_manifest("24.02-20261001-00000000", nlp.manifest("24.02"))
    kiln.named = {digest: name for name, digest in digests.items()}
    return kiln


def test_catalog_lists_every_release_of_the_registry_newest_first(shop):
    rows = shop("catalog", "--json").json
    assert [(shop.named[row["digest"]], row["state"], row["level"]) for row in rows] == [
        ("old", "invalid", None),
        ("old", "certified", "multi-gpu"),
        ("revoked", "revoked", "gpu"),
        ("held", "held", "gpu"),
        ("new", "certified", "gpu"),
        ("arm", "certified", "gpu"),
        ("older", "certified", "gpu"),
        ("cpu", "certified", "cpu"),
    ]
    assert (rows[1]["aliases"], rows[1]["versions"]["cuda"]) == (["24.02"], "12.3.2.001")
    assert "2 x Test GPU" in rows[1]["hardware"][0]
    table = shop("catalog", "--image", f"{shop.env['TORCHKILN_REGISTRY']}/nlp:26.10").out
    assert "revoked: leaks a token" in table
    assert "24.02" not in table


def test_in_a_workspace_catalog_takes_its_images(shop, kiln):
    kiln.spec("base: cpu", "tools")
    kiln.spec("base: cpu", "unpublished")
    assert [row["variant"] for row in kiln("catalog", "--json", **shop.env).json] == ["cpu"]


def test_catalog_finds_who_has_a_package_and_names_what_it_could_not_search(shop):
    finished = shop("catalog", "--package", "urllib3<2", "--package", "git<2.39.5", "--json")
    assert {shop.named[row["digest"]]: row["packages"] for row in finished.json} == {
        "older": {"urllib3": "1.26.18"},
        "revoked": {"urllib3": "1.0"},
        "new": {"git (apt)": "1:2.39.2-1.1"},
    }
    assert "not searched" in finished.err
    assert "24.02-20261001-00000000" in finished.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpu H100 --driver 535.104 --platform amd64", "new"),
        ("--gpu H100 --driver 550 --platform amd64 --native", "old"),
        ("--gpu H100 --driver 615 --platform amd64 --level multi-gpu", "old"),
        ("--gpu V100 --driver 580 --platform amd64", "old"),
        ("--gpu GH200 --driver 580", "arm"),
        ("--gpu none --platform amd64", "cpu"),
    ],
)
def test_pick_prints_the_digest_and_nothing_else(shop, flags, expected):
    image = "tools" if expected == "cpu" else "nlp"
    reference = f"{shop.env['TORCHKILN_REGISTRY']}/{image}@{shop.digests[expected]}"
    assert shop("pick", *flags.split()).out == f"{reference}\n"


def test_pick_says_why_none_will_run(shop):
    finished = shop("pick", "--gpu", "RTX 3090", "--driver", "470", "--platform", "amd64", status=1)
    assert not finished.out
    for reason in [
        "and 1 older: CUDA 12.3 needs driver 525 at least",
        "CUDA 13.4 needs driver 580 at least",
        "revoked: leaks a token",
        "held: slower",
        "it is for linux/arm64",
        "it has no CUDA",
    ]:
        assert reason in finished.err


def test_pick_asks_nvidia_smi_and_suits_every_gpu_that_it_names(shop, kiln):
    gpus = "NVIDIA H100 80GB HBM3, 550.54.15, 9.0\nQuadro GV100, 550.54.15, 7.0"
    kiln.write("bin/nvidia-smi", f"#!/bin/sh\necho '{gpus}'\n").chmod(0o755)
    path = f"{kiln.root}/bin:{os.environ['PATH']}"
    chosen = shop("pick", "--platform", "amd64", "--json", PATH=path).json
    assert shop.named[chosen["digest"]] == "old"


def test_pick_takes_a_pool_of_the_fleet(shop, kiln):
    kiln.write("torchkiln.yaml", "fleet: {train: {gpu: H100, driver: 535}}")
    chosen = kiln("pick", "--pool", "train", "--platform", "amd64", "--json", **shop.env).json
    assert shop.named[chosen["digest"]] == "new"
    assert "forward-compatibility" in chosen["cautions"][0]


def test_with_a_key_pick_skips_what_it_did_not_sign(kiln, repository_of):
    repository = repository_of(kiln, "app")
    with offline_signing(kiln.root, "ours"):
        signed = shelve(repository, "cpu", "2026-01-01", key=SigningKey(f"{kiln.root}/ours.key"))
        shelve(repository, "cpu", "2026-02-01")
        flags = ["--image", "app", "--gpu", "none", "--platform", "amd64", "--json"]
        chosen = kiln("pick", *flags, "--key", "ours.pub").json
    assert (chosen["digest"], chosen["authenticated"]) == (signed, True)
    assert "signed by" in chosen["passed_over"][0]["reason"]


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("pick", 2, "no nvidia-smi"),
        ("pick --gpu X9 --driver 600", 2, "--capability"),
        ("catalog --image nlp:26.1", 2, "Did you mean `26.10`?"),
        ("catalog --image npl", 1, "has no releases"),
    ],
)
def test_wrong_input_is_explained(shop, arguments, status, said):
    assert said in shop(*arguments.split(), status=status, PATH=str(PROGRAMS)).err


def test_a_published_image_is_reported_from_its_certificate(shop):
    shop("report", "--ref", f"nlp@{shop.digests['held']}", "--out", "page.html")
    page = (shop.root / "page.html").read_text()
    for text in ("Certified at gpu", shop.digests["held"], "slower", "Nothing was authenticated"):
        assert text in page
    assert "leaks a token" in shop("report", "--ref", "nlp:26.10", status=1).err


@pytest.fixture
def watched(kiln, registry, repository_of, tmp_path):
    """Six releases of `app`, the newest first, which `kiln` reads through a proxy."""
    app = repository_of(kiln, "app")
    digests = [shelve(app, "cpu", f"2026-01-0{day}") for day in range(1, 7)][::-1]
    with proxy_before(registry) as proxy:
        kiln.env["TORCHKILN_HOME"] = str(tmp_path)
        kiln.env["TORCHKILN_REGISTRY"] = kiln.env["TORCHKILN_REGISTRY"].replace(
            registry, proxy.host
        )
        yield app, digests, proxy


def states_in(kiln):
    return [row["state"] for row in kiln("catalog", "--image=app", "--json").json]


def test_catalog_asks_each_question_once_and_keeps_only_blobs(kiln, watched, tmp_path):
    def asked():
        paths = []
        proxy.habit = lambda request: paths.append(request.path)
        assert states_in(kiln) == ["certified"] * 6
        assert len(paths) == len(set(paths))
        return [{path for path in paths if part in path} for part in ("/manifests/", "/blobs/")]

    _, _, proxy = watched
    manifests, blobs = asked()
    assert (len(manifests), len(blobs)) == (6 * 4 + 1, 6 * 2)
    assert asked() == [manifests, set()]

    one, other, *_ = (tmp_path / "blobs").iterdir()
    one.write_bytes(other.read_bytes())
    assert [path[-64:] for path in asked()[1]] == [one.name]

    (tmp_path / "blobs").rename(tmp_path / "elsewhere")
    (tmp_path / "blobs").touch()  # Nothing can be kept now.
    assert states_in(kiln) == ["certified"] * 6


def test_a_full_cache_and_an_old_list_of_tags_hide_no_change(kiln, watched):
    app, digests, proxy = watched
    assert states_in(kiln) == ["certified"] * 6
    old = 200, {}, json.dumps({"tags": app.tags()}).encode()
    proxy.habit = lambda request: old if "/tags/list" in request.path else None

    def tag_of(digest, start):
        return next(tag for tag in app.tags() if tag.startswith(start) and digest[7:15] in tag)

    withdraw(app, "revoked", digests[0], "leaks a token")
    withdraw(app, "held", digests[1], "slower")
    app.put_manifest(tag_of(digests[2], "cert-"), app.manifest(tag_of(digests[5], "cert-")))
    app.put_manifest(tag_of(digests[4], "cpu-"), app.manifest(digests[5]))

    assert states_in(kiln) == ["revoked", "held", "invalid", "certified", "invalid", "certified"]
    picked = kiln("pick", "--gpu=none", "--platform=linux/amd64", "--image=app").out
    assert picked.strip().endswith(digests[3])


def test_releases_are_read_together_and_an_error_is_not_taken_for_absence(kiln, watched):
    def habit(request):
        if any(f"/revoked-{digest[7:]}" in request.path for digest in digests[1:4]):
            together.wait(60)

    _, digests, proxy = watched
    together, proxy.habit = threading.Barrier(3), habit
    assert (states_in(kiln), together.broken) == (["certified"] * 6, False)

    refused = f"/revoked-{digests[2][7:]}"
    proxy.habit = lambda request: (403, {}, b"") if refused in request.path else None
    assert "HTTP 403" in kiln("catalog", "--image=app", status=1).err


def test_revoke_reads_the_other_releases_together(kiln, watched):
    def habit(request):
        if any(f"/cert-{digest[7:]}" in request.path for digest in digests[1:4]) and not met:
            together.wait(60)
            met.append(request.path)

    _, digests, proxy = watched
    together, met, proxy.habit = threading.Barrier(3), [], habit

    kiln("revoke", f"app@{digests[5]}", "--reason=leaks a token")

    assert (len(met), together.broken) == (3, False)


def test_a_release_that_cannot_be_read_stops_only_what_needs_it(kiln, watched):
    app, digests, proxy = watched
    damaged = [tag for tag in app.tags() if digests[3][7:15] in tag]
    proxy.habit = lambda request: (403, {}, b"") if request.path.endswith(tuple(damaged)) else None

    kiln("rollback", "--image=app:cpu", "--reason=slower")

    assert app.manifest("cpu").digest == digests[1]
    assert "HTTP 403" in kiln("catalog", "--image=app", status=1).err


@pytest.mark.parametrize("faults", [1, 2])
def test_a_fault_while_reading_ahead_is_not_taken_for_an_answer(watched, monkeypatch, faults):
    def habit(request):
        if request.path.endswith(withdrawal_tag("revoked", digests[2])) and left:
            return left.pop()
        return None

    app, digests, proxy = watched
    withdraw(app, "revoked", digests[2], "leaks a token")
    monkeypatch.setattr(connection, "PAUSES", ())
    releases = RepositoryState(behind(proxy, app)).releases()
    assert next(releases).is_good
    left, proxy.habit = [(500, {}, b"")] * faults, habit

    assert next(releases).is_good
    if faults == 1:
        assert next(releases).revoked
    else:
        with pytest.raises(Unavailable):
            next(releases)
    assert not left


def test_what_was_fetched_ahead_hides_no_later_write(watched):
    app, digests, _ = watched
    tags = [withdrawal_tag("revoked", digest) for digest in digests]
    answers = app.read_each(tags, app.manifest, app.manifest)
    assert [next(answers), next(answers)] == [None, None]

    withdraw(app, "revoked", digests[2], "leaks a token")

    assert app.manifest(tags[2])


@pytest.mark.full
def test_500_releases_fit_in_200_mb(kiln, repository_of):
    repository = repository_of(kiln, "many")
    for number in range(500):
        python = {f"package-{each}": f"1.{number}" for each in range(300)}
        shelve(repository, "cpu", date(2025, 1, 1) + timedelta(number), python=python)
    # A child starts from its parent's peak, so a small Python stands between it and pytest.
    measure = (
        "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [PROGRAMS / "torchkiln", "catalog", "--package", "package-7<1.100"]
    output = subprocess.check_output(
        [sys.executable, "-c", measure, *command],
        cwd=kiln.root,
        env=os.environ | kiln.env,
        text=True,
    )
    assert output.count("package-7 1.") == 100
    assert int(output.split()[-1]) < 200_000
