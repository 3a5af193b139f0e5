"""Copies to folders and to other registries."""

import itertools
import os
import time
import tracemalloc

import pytest

from tests.support.proxy import behind, proxy_before
from tests.support.repositories import named_by, releases
from tests.support.tiny_images import history, mirror, push, snapshot, tiny_image, tiny_root
from torchkiln.errors import Failed
from torchkiln.hashing import hex_of
from torchkiln.reference import Reference
from torchkiln.registry import Layout, Repository
from torchkiln.releases import mirror as mirroring
from torchkiln.releases.revoke import revoke
from torchkiln.releases.rollback import roll_back
from torchkiln.releases.verify import verify


@pytest.fixture
def usb(kiln):
    return Layout(kiln.root / "usb/app")


def test_across_an_air_gap(kiln, app, usb, new_kiln, repository_of, docker):
    good, held, revoked = history(app, 0, 1, 2)
    revoke(app, revoked.reference, "CVE-1", None)
    roll_back(app, "cpu", None, "", None)
    kiln.spec("base: cpu")
    kiln.spec("base: cpu", "never-pushed")
    kiln("mirror", "--to", "./usb")
    assert snapshot(usb) == snapshot(app)
    assert kiln("verify", "./usb/app:cpu", "--json").json["reference"].endswith(good.digest)
    assert "CVE-1" in kiln("verify", f"./usb/app@{revoked.digest}", status=1).err

    far = new_kiln()
    arguments = ["mirror", "--from", usb.folder.parent, "--to", far.env["TORCHKILN_REGISTRY"]]
    far(*arguments)
    there = repository_of(far, "app")
    assert snapshot(there) == snapshot(app)
    assert verify(there, there.reference.with_digest(held.digest)).held
    assert far(*arguments, "--json").json[0]["written"] == []
    assert good.digest in docker("pull", f"{there.reference}:cpu")
    docker("rmi", f"{there.reference}:cpu")


def test_a_choice_of_releases_still_brings_every_revocation(app, usb):
    old, new = history(app, 0, 1)
    [other] = history(app, 2, variant="gpu")
    assert list(mirror(app, usb, "cpu", current=True).releases) == [new.reference.tag]
    assert list(mirror(app, usb, old.digest).releases) == [old.reference.tag]
    revoke(app, new.reference, "CVE-1", None)
    mirror(app, usb, other.reference.tag)
    assert (named_by(usb, "cpu"), named_by(usb, "gpu")) == (old.digest, other.digest)
    with pytest.raises(Failed, match="has no release of tpu"):
        mirror(app, usb, "tpu")


def test_the_alias_follows_a_rollback_but_not_a_stale_source(kiln, app, usb, repository_of):
    there = repository_of(kiln, "there")
    history(app, 0)
    mirror(app, usb)
    second, third = history(app, 1, 2)
    mirror(app, there)
    assert mirror(usb, there).written == []
    assert named_by(there, "cpu") == third.digest

    roll_back(app, "cpu", None, "", None)
    mirror(app, there, current=True)
    assert named_by(there, "cpu") == second.digest
    revoke(there, second.reference, "not allowed on this site", None)
    assert mirror(app, there).written == []


@pytest.mark.full
def test_layers_that_images_share_are_moved_once(kiln, repository_of, registry):
    root = tiny_root()
    for name in ("parent", "child"):
        repository = repository_of(kiln, name)
        push(repository, image := tiny_image(repository, root=root))
    layer, uploads = image.manifest.data["layers"][0]["digest"], []
    kiln("mirror", "--to", "./usb", "--image", "parent", "--image", "child")
    assert (kiln.root / "usb/child/blobs/sha256" / hex_of(layer)).stat().st_nlink == 2

    with proxy_before(registry, lambda request: uploads.append(request.body)) as proxy:
        kiln("mirror", "--from", "./usb", "--to", f"{proxy.host}/shared-{hex_of(layer)[:8]}")
    assert sum(root in body for body in uploads) == 1


def test_a_damaged_layer_stops_the_release(kiln, app, usb, repository_of):
    push(app, image := tiny_image(app))
    mirror(app, usb)
    layer = usb.folder / "blobs/sha256" / hex_of(image.manifest.data["layers"][0]["digest"])
    layer.write_bytes(layer.read_bytes()[::-1])
    for target in (repository_of(kiln, "there"), Layout(kiln.root / "copy/app")):
        with pytest.raises(Failed, match="has changed the content"):
            mirror(usb, target)
        assert target.tags() == []
    assert not list(kiln.root.glob("copy/**/*.partial"))


def test_what_is_not_valid_is_left_out_and_no_release_is_overwritten(kiln, app, usb):
    [release] = history(app, 0)
    app.put_manifest("cpu-20260102-00000000", stray := tiny_image(app).manifest)
    finished = kiln("mirror", "--to", "./usb", "--image", "app", status=1)
    assert "Left out, as not valid: cpu-20260102-00000000" in finished.err
    assert [each.reference.tag for each in releases(usb)] == [release.reference.tag]
    usb.put_manifest(release.reference.tag, stray)
    with pytest.raises(Failed, match=r"\[tag-moved\]"):
        mirror(app, usb)


@pytest.mark.full
def test_a_copy_cut_short_at_any_tag_is_safe_and_can_be_finished(app, usb, registry):
    _, revoked = history(app, 0, 1)
    revoke(app, revoked.reference, "CVE-1", None)
    mirror(app, usb)
    with proxy_before(registry) as proxy:
        for allowed in range(len(usb.tags())):
            there = Repository(Reference(proxy.host, f"{app.reference.repository}{allowed}"))
            writes = itertools.count()
            proxy.habit = lambda request, writes=writes, allowed=allowed: (
                (409, {}, b"") if request.written_tag and next(writes) >= allowed else None
            )
            with pytest.raises(Failed, match="HTTP 409"):
                mirror(usb, there)
            for release in releases(there):
                assert release.verified
                assert bool(release.revoked) == (release.reference.tag == revoked.reference.tag)
            proxy.habit = lambda request: None
            mirror(usb, there)
            assert snapshot(there) == snapshot(usb)


def test_a_release_that_is_revoked_while_its_layer_moves_arrives_revoked(
    app, usb, registry, monkeypatch
):
    slow = push(app, image := tiny_image(app, root=os.urandom(2_000_000)))
    layer = image.manifest.data["layers"][0]["digest"]
    monkeypatch.setattr(mirroring, "_FRESH_SECONDS", 0.5)

    def revoke_meanwhile(request):
        if request.path.endswith(layer):
            revoke(app, slow.reference, "CVE-1", None)
            time.sleep(0.5)

    with proxy_before(registry, revoke_meanwhile) as proxy:
        mirror(behind(proxy, app), usb)
    assert [each.revoked.reason for each in releases(usb)] == ["CVE-1"]


@pytest.mark.parametrize("fresh_seconds", [0, 30])
def test_more_releases_than_are_read_ahead(app, kiln, repository_of, monkeypatch, fresh_seconds):
    history(app, 0, 1, 2, 3, 4)
    monkeypatch.setattr(mirroring, "_FRESH_SECONDS", fresh_seconds)
    monkeypatch.setattr(mirroring, "_READ_AHEAD", 2)
    assert len(mirror(app, there := repository_of(kiln, "there")).releases) == 5
    assert snapshot(there) == snapshot(app)


def test_memory_does_not_grow_with_a_layer(kiln, app, usb, repository_of):
    push(app, tiny_image(app, root=os.urandom(40_000_000)))
    tracemalloc.start()
    try:
        mirror(app, usb)
        mirror(usb, there := repository_of(kiln, "there"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000
    assert snapshot(there) == snapshot(app)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mirror", "--to", "usb"], "a folder such as ./usb"),
        (["mirror", "--to", "./usb", "--from", "./absent"], "is not a folder"),
        (["mirror", "--to", "./usb"], "no workspace here"),
        (["mirror", "--to", "./usb", "--image", "../app"], "names no image"),
        (["verify", "./usb/app:cpu"], "is not an OCI layout"),
    ],
)
def test_bad_input(kiln, arguments, message):
    assert message in kiln(*arguments, status=2).err
