"""The same lock gives the same layers, and a change makes few new ones."""

import json
import os
import random
import shutil
import subprocess
import time
import uuid

import pytest

from tests.support.certifying import SITE, checks_of
from tests.support.packages import sha256, source_files, write_files, write_tar, write_wheel
from tests.support.small_base import pass_tests
from tests.support.workspace import PROGRAMS
from torchkiln.lock.layers import LARGE_BYTES
from torchkiln.spec.settings import load_settings

pytestmark = pytest.mark.slow


@pytest.fixture
def app(kiln, engine, small_base, own_name):
    """Writes a spec on the small base, builds it, and gives its added layers."""

    def build(steps, *flags, **keys):
        spec = {"base": small_base, "certify": "cpu", "steps": steps, **keys}
        kiln.spec(json.dumps(spec), own_name)
        kiln("build", *flags)
        return layers()

    def layers():
        return engine.config(build.image).layers[len(engine.config(small_base).layers) :]

    build.folder, build.layers = kiln.root / "images" / own_name, layers
    build.image = f"torchkiln/{own_name}:default"
    return build


def large(seed):
    return {f"{seed}.bin": random.Random(seed).randbytes(LARGE_BYTES)}


def test_one_lock_in_two_homes_at_other_times_and_umasks(
    app, kiln, engine, server, run_in, tmp_path
):
    extras = {
        "tool-1.0.data/scripts/tool": "#!python\nprint('tool')",
        "tool-1.0.data/data/share/tool.txt": "data",
    }
    write_wheel(
        app.folder, "tool", "1.0", code="A = {'x', 'y', None}\nB = 'a' in {'a', 'b'}", files=extras
    )
    write_wheel(app.folder, "big", "1.0", files=large("big"))
    project = source_files("ours", "1.0")
    project["backend.py"] = project["backend.py"].replace("time.time_ns()", "0")
    write_files(app.folder / "ours", project)
    write_files(app.folder / "conf", {"deep/a.txt": "a", "start": "#!/bin/sh"})
    (app.folder / "conf/start").chmod(0o755)
    archive = write_tar(server.folder / "tool.tar.gz", {"bin/tool": "tool"})
    download = {"url": server.url_of(archive), "sha256": sha256(archive), "to": "/opt/t"}
    kiln.env["TOKEN"] = uuid.uuid4().hex
    script = f"mkdir -p /root/.cache/pip; cat /proc/uptime > /root/.cache/pip/x; echo A=1 > {SITE}/made.py"
    steps = [
        {"pip": ["tool-1.0-py3-none-any.whl", "big-1.0-py3-none-any.whl", "./ours"]},
        {"copy": {"from": "conf", "to": "/opt/new/conf"}},
        {"download": download | {"extract": True}},
        {
            "run": f"{script}; python3 -c 'import made'; test -s /run/secrets/TOKEN",
            "secrets": "TOKEN",
        },
    ]
    first = app(steps, "--force")

    checkout, home = tmp_path / "checkout", tmp_path / "home"
    shutil.copytree(load_settings(kiln.root).home / "store/tools", home / "store/tools")
    time.sleep(1)  # a layer's times are whole seconds
    subprocess.run(
        f"mkdir {checkout}; cp -r {kiln.root}/images {checkout}; cd {checkout};"
        f"{PROGRAMS}/torchkiln build --locked --force",
        shell=True,
        umask=0o077,
        env=os.environ | kiln.env | engine.env | {"TORCHKILN_HOME": str(home)},
        check=True,
        timeout=300,
    )

    assert (checkout / app.folder.relative_to(kiln.root) / "conf").stat().st_mode & 0o77 == 0
    assert app.layers() == first
    assert len(set(first)) == 7
    use = "tool; /opt/new/conf/start; cat /opt/new/conf/deep/a.txt; python3 -v -c 'import made, tool' 2>&1"
    said = run_in(app.image, "sh", "-ec", use, options=["--user=4242"])
    assert said.startswith("tool\na")
    for module in ("made", "tool"):
        assert f"code object from '{SITE}/__pycache__/{module}.cpython-311.pyc'" in said


def test_a_change_to_one_package_makes_one_new_layer(app, kiln, server):
    name = f"p{uuid.uuid4().hex[:8]}"
    for part in ("big", "huge"):
        server.wheel(f"{name}{part}", "1.0", [f"{name}dep"], files=large(part))
    for part in ("dep", "late"):
        server.wheel(f"{name}{part}", "1.0")

    def step(*parts):
        return [{"pip": [name + part for part in parts], "indexes": f"{server.address}/simple"}]

    first = app(step("big", "huge"))
    second = app(step("big", "huge", "late"))
    server.wheel(f"{name}big", "2.0", files=large("bigger"))
    kiln("lock", f"--upgrade-package={name}big", "build")

    assert second[:3] + second[4:] == first
    assert [a == b for a, b in zip(second, app.layers(), strict=True)].count(False) == 1


def test_a_replaced_package_leaves_no_file_and_loses_none(app, run_in):
    """A file that moves from one package to another must survive the first one's removal."""
    write_wheel(app.folder, "giver", "1.0", files={"moved.txt": "old", "gone.txt": ""})
    write_wheel(app.folder, "giver", "2.0", files=large("giver"))
    write_wheel(app.folder, "taker", "1.0", files={"moved.txt": "new"})
    new = ["giver-2.0-py3-none-any.whl", "taker-1.0-py3-none-any.whl"]

    app([{"pip": "giver-1.0-py3-none-any.whl"}, {"pip": new}])

    said = run_in(
        app.image, "sh", "-c", f"cd {SITE}; cat moved.txt; echo; ls -d gone* giver-*; true"
    )
    assert said.split() == ["new", "giver-2.0.dist-info"]


def test_what_a_later_step_copies_is_newer_than_what_a_command_made(app):
    write_files(app.folder, {"patched.c": ""})
    copy = {"copy": {"from": "patched.c", "to": "/src/"}}
    is_current, is_stale = (f"[ {word} /src/patched.c -nt /src/out ]" for word in ("!", ""))

    assert app([copy, {"run": "touch /src/out"}, {"run": is_current}, copy, {"run": is_stale}])


def test_reproduce_names_the_step_and_the_files_that_differ(app, kiln, engine, own_name):
    write_files(app.folder, {"note": "first"})
    steps = [{"copy": {"from": "note", "to": "/opt/"}}, {"run": "echo same > /same"}]

    def release():
        pass_tests(kiln, engine, own_name)
        return kiln("push", "--json").json[0]["reference"]

    app(steps)
    stable = release()
    assert "All 3 added layers are the same" in kiln("reproduce", stable).out

    app([*steps, {"run": "cat /proc/sys/kernel/random/uuid > /random; echo same > /too"}])
    found = kiln("reproduce", release(), "--json", status=1).json
    [layer] = [each for each in found["layers"] if each["release"] != each["rebuild"]]
    assert (layer["step"], list(layer["files"])) == (
        f"images/{own_name}/image.yaml:1 run",
        ["/random"],
    )
    assert layer["files"]["/random"].startswith("content ")

    write_files(app.folder, {"note": "second"})
    said = kiln("reproduce", stable, status=1).text
    assert "is not what the release was built from" in said
    assert "/opt/note" in said
    assert "only in the rebuild" in said
    assert not [tag for tags in engine.image_tags().values() for tag in tags if "reproduced" in tag]


def test_max_size_is_a_check_and_sizes_are_shown(app, kiln, engine, small_base, own_name):
    write_wheel(app.folder, "big", "1.0", files=large("big"))
    limit = f"{engine.size(small_base) // 10**6 + 4}MB"
    check = ["test", "--only=size-is-within-limit", "--json"]
    app([{"env": {"A": "1"}}], max_size=limit)
    assert checks_of(kiln(*check))["size-is-within-limit"]["status"] == "passed"
    pass_tests(kiln, engine, own_name)
    before = kiln("push", "--json").json[0]["reference"]

    app([{"env": {"A": "2"}}, {"pip": "big-1.0-py3-none-any.whl"}], max_size=limit)

    failed = checks_of(kiln(*check, status=1))["size-is-within-limit"]
    assert "image.yaml:1 pip big, 4.0 MB" in failed["message"]
    assert failed["figures"]["bytes"] == engine.size(app.image)
    kiln("report")
    assert "pip big" in (kiln.root / f"build/{own_name}/default/report.html").read_text()
    assert kiln("diff", before, own_name, "--json").json["variables"] == {"A": ["1", "2"]}


def test_too_many_layers_are_refused_before_any_is_built(app, kiln, small_base, own_name):
    app([])
    spec = {"base": small_base, "certify": "cpu", "steps": [{"run": "false"}] * 124}
    kiln.spec(json.dumps(spec), own_name)

    said = kiln("build", status=2).err

    assert "would have 126 layers, 1 of them its base's. Docker allows 125" in said


def test_a_dockerfiles_from_is_pinned_and_force_runs_its_steps(
    kiln, engine, docker, registry, small_base, own_name, run_in
):
    moving, image = f"{registry}/bases/{own_name}:1", f"torchkiln/{own_name}:default"

    def publish(mark):
        docker("build", "-t", moving, "-", input=f"FROM {small_base}\nENV MARK={mark}")
        docker("push", moving)
        engine.untag(moving)

    def state():
        return engine.config(image).env["MARK"], run_in(image, "cat", "/random")

    dockerfile = (
        f"ARG TAG=1\nFROM {moving[:-1]}${{TAG}}\nRUN cat /proc/sys/kernel/random/uuid > /random\n"
    )
    kiln.write(f"images/{own_name}/Dockerfile", dockerfile)
    kiln.spec("dockerfile: Dockerfile\ncertify: cpu", own_name)
    publish("old")
    kiln("build")
    _, first = state()
    publish("new")

    kiln("build", "--force")
    mark, second = state()
    assert (mark, second == first) == ("old", False)
    kiln.write(f"images/{own_name}/Dockerfile", f"{dockerfile}ENV EDITED=1")
    kiln("build")
    assert state()[0] == "old"
    kiln("lock", "--upgrade", "build")
    assert state()[0] == "new"
