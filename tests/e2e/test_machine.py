"""The private engine and the local registry."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.workspace import PROGRAMS
from torchkiln.build.site import Site
from torchkiln.engine import Engine
from torchkiln.machine import local_registry
from torchkiln.machine.local_registry import LocalRegistry
from torchkiln.machine.private_engine import PrivateEngine
from torchkiln.reference import Reference
from torchkiln.registry import Repository
from torchkiln.spec.settings import Settings


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("dockerd"), reason="only root runs a private engine"
)
def test_a_killed_engine_starts_again_and_down_stops_only_ours(kiln, engine, tmp_path):
    private = PrivateEngine(tmp_path)
    kiln.env |= {"TORCHKILN_HOME": str(tmp_path), "DOCKER_HOST": private.address}

    def set_up():
        # A network of its own: an engine without a bridge deletes another engine's docker0.
        command = ["unshare", "--net", PROGRAMS / "torchkiln", "setup"]
        subprocess.run(command, cwd=kiln.root, env=os.environ | kiln.env, check=True, timeout=200)
        assert Engine(private.address).platform == engine.platform
        return private.daemon.process()

    try:
        first = set_up()
        assert {"--iptables=false", "--ip-forward=false", "--bridge=none"} <= set(first.cmdline())
        assert set_up() == first
        first.kill()
        psutil.wait_procs([first], timeout=5)
        assert set_up() != first
    finally:
        stopped = kiln("down").err
    assert "Stopped the private Docker engine" in stopped
    assert private.daemon.process() is None
    assert str(tmp_path) not in Path("/proc/mounts").read_text()
    assert engine.config("torchkiln/absent:tag") is None  # the engine in use still answers


def test_the_local_registry_keeps_its_address_and_its_data(tmp_path):
    server = LocalRegistry(tmp_path)
    try:
        repository = Repository(Reference.parse(f"{server.start(first_port=0)}/kept"))
        repository.put_artifact("tag", "application/x-test", {"text/plain": b"data"})
        server.daemon.stop()
        assert server.start() == repository.reference.host
        assert repository.artifact_file("tag", "text/plain") == b"data"
    finally:
        server.daemon.stop()


def test_without_the_program_the_local_registry_runs_in_a_container(
    shipped_built, docker, tmp_path, monkeypatch, engine
):
    # Docker Hub's image is out of reach, so the same program is put into an image of that name.
    shutil.copy(local_registry.registry_program(), tmp_path / "program")
    (tmp_path / "Dockerfile").write_text(
        'FROM torchkiln/pytorch:cpu\nCOPY program /\nENTRYPOINT ["/program"]\n'
    )
    image = "mirror.invalid/library/registry:2"
    Site(engine, Settings()).build(
        tmp_path, lambda _: None, print, context=tmp_path, platform=engine.platform, tag=image
    )
    monkeypatch.setattr(local_registry, "registry_program", lambda: None)
    monkeypatch.setenv("DOCKER_HOST", engine.env.get("DOCKER_HOST") or os.environ["DOCKER_HOST"])
    server = LocalRegistry(tmp_path, {"docker.io": "mirror.invalid"})
    try:
        repository = Repository(Reference.parse(f"{server.start(first_port=0)}/kept"))
        repository.put_artifact("tag", "application/x-test", {"text/plain": b"data"})
        assert docker("ps", "--quiet", f"--filter=ancestor={image}")
    finally:
        server.daemon.stop()
    assert not docker("ps", "--quiet", f"--filter=ancestor={image}")
    assert list(tmp_path.glob("registry/data/**/kept"))


def test_down_leaves_a_process_that_took_over_the_id(kiln, tmp_path):
    with subprocess.Popen(["sleep", "60"]) as stranger:
        (tmp_path / "registry").mkdir()
        (tmp_path / "registry/process.json").write_text(f'{{"pid": {stranger.pid}}}')
        assert "Neither is running" in kiln("down", TORCHKILN_HOME=str(tmp_path)).err
        assert stranger.poll() is None
        stranger.kill()
