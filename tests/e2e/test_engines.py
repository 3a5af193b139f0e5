"""The whole line on Docker 26 with buildx and the containerd store, and on Podman."""

import json
import os
import subprocess
import uuid

import pytest

from tests.e2e.gallery.faults import TOKEN
from tests.support.certifying import SITE, checks_of, only
from tests.support.engines import ENGINES
from tests.support.packages import source_files, write_files, write_wheel
from tests.support.servers import free_ports
from tests.support.small_base import make_small_base, pass_tests, remove_images
from torchkiln.build.builtin_base import debian_root
from torchkiln.engine import Engine
from torchkiln.engine.layers import layer_folders, layers
from torchkiln.errors import Unavailable
from torchkiln.launch.docker import DockerLauncher, DockerSetup
from torchkiln.launch.job import Job
from torchkiln.reference import Reference
from torchkiln.run.services import Services

pytestmark = pytest.mark.full


@pytest.fixture(scope="module", params=list(ENGINES))
def selected(request, registry):
    with ENGINES[request.param](registry) as env:
        yield env


@pytest.fixture(scope="module")
def other(selected):
    return Engine(selected["DOCKER_HOST"])


@pytest.fixture
def kiln(new_kiln, selected):
    (kiln := new_kiln()).env |= selected
    return kiln


@pytest.fixture(scope="module")
def small_base(new_kiln, selected, other, registry):
    (seed := new_kiln()).env |= selected
    seed.spec("base: cpu", "seed")
    seed("build")
    reference = f"{registry}/bases/{uuid.uuid4().hex[:8]}:1"
    make_small_base(other, "torchkiln/seed:default", reference)
    return reference


def docker(kiln, *words):
    subprocess.run(["docker", *words], env=os.environ | kiln.env, check=True, timeout=120)


def write_spec(kiln, base, *steps):
    kiln.spec(json.dumps({"base": base, "certify": "cpu", "steps": steps}))


def test_from_spec_to_tag_and_again_to_the_same_layers(kiln, other):
    write_files(kiln.root / "images/app/ours", source_files("ours", "1.0"))
    kiln.write("images/app/note", "text")
    kiln.env["TOKEN"] = uuid.uuid4().hex
    steps = [
        {"apt": "jq"},
        {"pip": ["einops", "./ours"]},
        {"copy": {"from": "note", "to": "/opt/"}},
    ]
    write_spec(kiln, "cpu", *steps, {"run": 'test -n "$TOKEN" && touch /x', "secrets": "TOKEN"})

    kiln("build", "test", "push")

    assert kiln("verify", "app:default", "--json").json["level"] == "cpu"
    assert "has been tested" in kiln("build", "test", "push").err
    assert "All 6 added layers are the same" in kiln("reproduce", "app:default").out
    [listed] = [each["packages"]["layers"] for each in results(kiln) if each["suite"] == "image"]
    assert listed[1]["title"].endswith("apt")
    number = len(other.config("torchkiln/app:default").layers) - 6
    read = layers(other, "torchkiln/app:default", [number])
    [files] = [{each.name: each.size for each in archive} for _, archive in read]
    assert "./usr/bin/jq" in files
    # Engines add their own overhead: tar's headers, or whole blocks.
    assert listed[1]["bytes"] == pytest.approx(sum(files.values()), rel=0.15)
    assert layer_folders(other, "torchkiln/app:default"), "no-secrets would save the whole image"


def test_layers_are_read_in_place_at_the_depth_of_an_ngc_image(kiln, other, small_base):
    lines = [f"FROM {small_base}"]
    for number in range(70):
        kiln.write(f"deep/{number}", str(number))
        lines.append(f"COPY {number} /deep/")
    kiln.write("deep/Dockerfile", "\n".join(lines))
    builder = "podman" if other.podman_version else "docker"
    command = [builder, "build", "--quiet", "--tag=torchkiln/deep:1", kiln.root / "deep"]
    subprocess.run(command, env=os.environ | kiln.env, check=True, timeout=600)

    count = len(other.config("torchkiln/deep:1").layers)
    assert len(layer_folders(other, "torchkiln/deep:1")) == count > 70
    read = layers(other, "torchkiln/deep:1", [count - 70, count - 1])
    names = [[each.name for each in archive if each.isfile()] for _, archive in read]
    assert names == [["./deep/0"], ["./deep/69"]]


def results(kiln):
    files = (kiln.root / "build/app/default/results").glob("*.json")
    return [json.loads(file.read_text()) for file in files]


def test_a_sample_of_the_gallery(kiln):
    leak = f"printf %s%s {TOKEN[:9]} {TOKEN[9:]} > /opt/login"
    faults = f"{leak}; echo 1/0 > {SITE}/shy.py; touch /opt/far; chown 70000 /opt/far"
    write_spec(kiln, "cpu", {"run": faults}, {"run": "rm /opt/login"})
    named = {"no-secrets": "/opt/login", "packages-import": "shy", "layers-can-be-pulled": "70000"}

    checks = checks_of(kiln("build", "test", "--json", *only(named), status=1))

    for name, words in named.items():
        assert (checks[name]["status"], words in checks[name]["message"]) == ("failed", True)


def test_a_pipe_that_fails_names_its_step(kiln, small_base):
    steps = "  - run: 'true'\n  - env: {A: b}\n  - run: echo said; false | cat\n  - run: 'true'"
    kiln.spec(f"base: {small_base}\ncertify: cpu\nsteps:\n{steps}")

    said = kiln("build", status=1).err

    assert "image.yaml:6: The step `run: echo said; false | cat` failed." in said
    assert "    said\n" in said


def test_the_layer_cache_keeps_what_is_unchanged_and_sees_an_edit(kiln, other, small_base):
    write_wheel(kiln.root / "images/app", "tiny", "1.0")
    random = {"run": "cat /proc/sys/kernel/random/uuid > /random"}
    copy = {"copy": {"from": "note", "to": "/"}}
    write_spec(kiln, small_base, {"pip": "tiny-1.0-py3-none-any.whl"}, random, copy)
    kiln.env["TORCHKILN_BUILD_CACHE"] = kiln.env["TORCHKILN_REGISTRY"]
    built = []
    for text in ("one", "two"):
        kiln.write("images/app/note", text)
        kiln("build")
        pass_tests(kiln, other, "app")
        kiln("push")
        built.append(other.config("torchkiln/app:default").layers)
        if not other.podman_version:  # Docker must find them in the registry
            remove_images(other, "app")
            docker(kiln, "builder", "prune", "--all", "--force")

    assert [a == b for a, b in zip(*built, strict=True)] == [True, True, True, False, True]


def test_a_push_that_fails_gives_the_engines_reason(other, small_base):
    [port] = free_ports(1)

    with pytest.raises(Unavailable, match="connection refused"):
        other.push(small_base, Reference.parse(f"127.0.0.1:{port}/app:1"), print)


def test_a_base_that_was_rebuilt_here_wins_over_the_registrys(kiln, other, small_base):
    base = f"{small_base.rpartition(':')[0]}:own"

    docker(kiln, "tag", small_base, base)
    docker(kiln, "push", base)
    docker(kiln, "pull", base)
    write_spec(kiln, base)
    kiln("lock")
    assert kiln.lock().base.kind == "registry"

    kiln.spec(
        json.dumps({"base": small_base, "certify": "cpu", "steps": [{"run": "touch /new"}]}),
        "newer",
    )
    kiln("build", "--image", "newer")
    docker(kiln, "tag", "torchkiln/newer:default", base)
    kiln("lock", "--upgrade", "--image", "app")
    assert kiln.lock().base.digest == other.config(base).content_id


def test_a_job_gets_its_gpus_or_advice_and_never_starts_without_them(other, small_base):
    # An engine that itself runs in a container may not lift this limit.
    launcher = DockerLauncher(other, DockerSetup(flags=["--ulimit=memlock=65536"]))

    def run(*gpus):
        return launcher.run(Job(small_base, ["env"], 60, gpus=gpus)).output

    with pytest.raises(Unavailable, match="NVIDIA Container Toolkit"):
        run("GPU-unknown")
    if other.podman_version:
        given = [line for line in run("GPU-aa", "GPU-cc").split() if line.startswith("GIVEN_")]
        assert sorted(given) == ["GIVEN_0=GPU-aa", "GIVEN_2=GPU-cc"]


def test_a_dockerfile_is_judged_against_a_from_that_has_no_python(kiln, other, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", kiln.env["DOCKER_HOST"])
    debian = debian_root(Services(kiln.root).site, other.platform, print)
    kiln.write("images/app/Dockerfile", f"""
        FROM {debian}
        RUN apt-get update && apt-get install -y --no-install-recommends python3
        ENV RANK=0
    """)  # fmt: skip
    kiln.spec("dockerfile: Dockerfile\ncertify: cpu")
    names = ["no-host-is-baked-in", "compiler-works"]
    checks = checks_of(kiln("build", "test", "--json", *only(names), status=1))
    assert [checks[name]["status"] for name in names] == ["failed", "inherited"]
