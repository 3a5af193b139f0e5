"""A fresh runner: a second, empty engine, with the registry and a saved wheel store alone."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.small_base import pass_tests
from tests.support.workspace import PROGRAMS
from torchkiln.engine import Engine
from torchkiln.machine.local_registry import LocalRegistry
from torchkiln.machine.private_engine import PrivateEngine
from torchkiln.reference import Reference
from torchkiln.spec.settings import load_settings

# In a network of its own: an engine without a bridge deletes another engine's docker0.
START_SERVERS = """
import fcntl, pathlib, socket, struct, sys
from torchkiln.machine.local_registry import LocalRegistry
from torchkiln.machine.private_engine import PrivateEngine
SIOCSIFFLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
LocalRegistry(pathlib.Path(sys.argv[1])).start()
PrivateEngine(pathlib.Path(sys.argv[2])).start()
"""
DIFFERENT_EACH_TIME = "cat /proc/sys/kernel/random/uuid >"


@contextmanager
def fresh_runner(kiln, registry, home):
    """Yield its engine, and a function that runs torchkiln there."""
    private = PrivateEngine(home)
    env = os.environ | kiln.env | {"TORCHKILN_HOME": str(home), "DOCKER_HOST": private.address}

    def run(*arguments):
        enter = ["nsenter", f"--net=/proc/{private.daemon.process().pid}/ns/net"]
        options = {"cwd": kiln.root, "env": env, "capture_output": True, "timeout": 600}
        result = subprocess.run([*enter, PROGRAMS / "torchkiln", *arguments], text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stderr

    try:
        homes = registry.daemon.folder.parent, home
        start = ["unshare", "--net", sys.executable, "-c", START_SERVERS, *homes]
        subprocess.run(start, check=True, timeout=200)
        yield Engine(private.address), run
    finally:
        private.stop()
        registry.daemon.stop()
        shutil.rmtree(private.daemon.folder, ignore_errors=True)


@pytest.fixture
def own_registry(tmp_path):
    yield (server := LocalRegistry(tmp_path / "registry"))
    server.daemon.stop()


@pytest.mark.full
def test_the_layers_and_a_base_that_was_built_come_from_the_registry(
    kiln, engine, small_base, own_name, own_registry, server, tmp_path
):
    prefix, child = f"{own_registry.start(first_port=0)}/team", f"{own_name}-child"
    kiln.env |= {"TORCHKILN_REGISTRY": prefix, "TORCHKILN_BUILD_CACHE": prefix}
    # A Dockerfile is judged against its FROM image, so the runners have to reach that too.
    engine.push(small_base, start := Reference.parse(f"{prefix}/small:1"), print)
    kiln.write(
        f"images/{own_name}/Dockerfile", f"FROM {start}\nRUN {DIFFERENT_EACH_TIME} /{own_name}"
    )
    steps = f"[pip: ['tiny @ {server.url_of(server.wheel('tiny', '1.0'))}'], run: {DIFFERENT_EACH_TIME} /parent]"
    kiln.spec(f"dockerfile: Dockerfile\ncertify: cpu\nsteps: {steps}", own_name)
    kiln.spec(f"parent: {own_name}\nsteps: [run: {DIFFERENT_EACH_TIME} /child]", child)
    kiln("build")
    for image in (own_name, child):
        pass_tests(kiln, engine, image)
    kiln("push", "--jobs", "2")
    published = engine.config(f"torchkiln/{child}:default").layers
    own_registry.daemon.stop()

    saved = load_settings(kiln.root).home / "store"
    wheel = f"files/{kiln.lock(own_name).sections[0].added[0].origin.sha256}"
    # The second takes its layers from an image that was itself built from the cache.
    for runner in ("first", "second"):
        for entry in ("tools", wheel):
            shutil.copytree(saved / entry, tmp_path / runner / "store" / entry)
        kiln.write("recipes/mine.py", f"# A change to the recipes, on the {runner} runner")
        with fresh_runner(kiln, own_registry, tmp_path / runner) as (fresh, run):
            assert "Getting the base from" in run("build", "--image", child, "--locked")
            rebuilt = fresh.config(f"torchkiln/{child}:default").layers
            pass_tests(kiln, fresh, child)
            run("push", "--image", child)
        assert rebuilt[:-1] == published[:-1], runner
        assert rebuilt[-1] != published[-1]


def test_a_cache_that_is_not_there_stops_no_build(kiln, engine, small_base, own_name, own_registry):
    address = own_registry.start(first_port=0)
    own_registry.daemon.stop()
    kiln.spec(f"base: {small_base}\ncertify: cpu", own_name)
    assert "Could not use" in kiln("build", TORCHKILN_BUILD_CACHE=f"{address}/team").err
    assert engine.config(f"torchkiln/{own_name}:default")
