"""A large base is uploaded while its image is tested, and nothing of the steps is."""

import json
import threading

import pytest

from tests.e2e.gallery.faults import TOKEN
from tests.support.in_process import InProcessKiln
from tests.support.proxy import proxy_before
from tests.support.small_base import pass_tests
from torchkiln.certify.image.suite import ImageSuite
from torchkiln.jobs import Background
from torchkiln.reference import Reference
from torchkiln.releases.tags import base_tag
from torchkiln.run import base_upload

LEAK = {"run": f"printf %s%s {TOKEN[:9]} {TOKEN[9:]} > /login"}


@pytest.fixture
def kiln(kiln, monkeypatch):
    """Every base counts as large. Only `no-secrets` runs, since the small base has no torch."""
    run = ImageSuite.run
    monkeypatch.setattr(base_upload, "LARGE_BYTES", 1)
    monkeypatch.setattr(ImageSuite, "run", lambda self, _, logs: run(self, ["no-secrets"], logs))
    return InProcessKiln(kiln.root, kiln.env)


@pytest.fixture
def slow_checks(monkeypatch):
    """The checks outlast the upload."""
    start = Background.start
    monkeypatch.setattr(Background, "start", lambda self, work: (start(self, work), self.wait()))


def write_spec(kiln, name, base, *steps):
    kiln.spec(json.dumps({"base": base, "certify": "cpu", "steps": steps}), name)


@pytest.mark.parametrize("chain", [["stage"], ["test", "push"]])
@pytest.mark.usefixtures("slow_checks")
def test_only_the_base_is_there_when_a_secret_is_found(
    kiln, engine, repository_of, small_base, own_name, chain
):
    write_spec(kiln, own_name, small_base, LEAK)

    assert "no-secrets" in kiln("build", *chain, status=1).err

    base, repository = engine.config(small_base), repository_of(kiln, own_name)
    assert list(repository.tags()) == [tag := base_tag(base.content_id)]
    assert repository.image(tag, base.platform).config.layers == base.layers


@pytest.mark.usefixtures("slow_checks")
def test_a_chain_that_does_not_upload_sends_nothing(kiln, repository_of, small_base, own_name):
    write_spec(kiln, own_name, small_base, LEAK)

    assert "no-secrets" in kiln("build", "test", status=1).err

    assert not repository_of(kiln, own_name).tags()


@pytest.mark.usefixtures("slow_checks")
def test_a_base_of_ours_waits_for_the_gate(kiln, engine, repository_of, small_base, own_name):
    write_spec(kiln, parent := f"{own_name}-parent", small_base)
    kiln("build")
    pass_tests(kiln, engine, parent)
    kiln("push")
    write_spec(kiln, own_name, f"{repository_of(kiln, parent).reference}:default", LEAK)

    assert "no-secrets" in kiln("build", "stage", "--image", own_name, status=1).err

    assert not repository_of(kiln, own_name).tags()


@pytest.mark.usefixtures("slow_checks")
def test_a_base_with_a_secret_waits_too(kiln, docker, repository_of, small_base, own_name):
    base = f"{repository_of(kiln, 'bases').reference}:1"
    container = docker("create", "--pull=never", small_base, "sh").strip()
    docker("commit", f"--change=ENV HF_TOKEN={TOKEN}", container, base)
    docker("rm", container)
    docker("push", base)
    write_spec(kiln, own_name, base, LEAK)

    assert "no-secrets" in kiln("build", "stage", status=1).err

    assert not repository_of(kiln, own_name).tags()


def test_a_failed_check_does_not_wait_for_the_upload(
    kiln, engine, registry, small_base, own_name, monkeypatch
):
    write_spec(kiln, own_name, small_base, LEAK)
    asked, released = threading.Event(), threading.Event()
    start = Background.start
    monkeypatch.setattr(Background, "start", lambda self, work: (start(self, work), asked.wait(60)))

    def stall(request):
        if "/blobs/" in request.path and request.headers["User-Agent"].startswith("docker/"):
            asked.set()
            released.wait(600)

    with proxy_before(registry, stall) as proxy:
        try:
            said = kiln("build", "stage", status=1, TORCHKILN_REGISTRY=f"{proxy.host}/team").err
        finally:
            released.set()

    assert asked.is_set()
    assert "no-secrets" in said
    assert "Uploading the base" not in said
    pinned = Reference.parse(small_base).with_digest(kiln.lock(own_name).base.digest)
    assert engine.config(str(pinned))
