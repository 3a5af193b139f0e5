"""Specs in the manner of Megatron-LM, BioNeMo and LLaMA-Factory, on small projects of our own."""

import json
import os
import subprocess
import uuid

import pytest
from uv import find_uv_bin

from tests.support.certifying import checks_of, only
from tests.support.packages import commit, source_files, write_files


@pytest.fixture
def app(kiln, server, small_base, own_name):
    """Writes a spec. Its packages come from `server` alone."""
    kiln.spec(
        json.dumps({"base": small_base, "certify": "cpu", "steps": [{"uninstall": "a"}]}), own_name
    )
    kiln("build")  # puts uv into the store, from the machine's real index
    kiln.env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": server.url}
    kiln.env |= {"PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}

    def write(steps, base=small_base, **keys):
        kiln.spec(json.dumps({"base": base, "certify": "cpu", "steps": steps, **keys}), own_name)

    write.folder, write.image = kiln.root / "images" / own_name, f"torchkiln/{own_name}:default"
    return write


def test_a_uv_project_with_a_git_source_a_member_and_an_override(
    app, kiln, server, own_name, run_in
):
    server.wheel("launcher", "0.7", ["urls<2"])
    server.wheel("urls", "1.26"), server.wheel("urls", "2.6"), server.wheel("tests", "1.0")
    server.wheel("torch", "2.9", ["nvidia-cublas"]), server.wheel("nvidia-cublas", "1.0")
    (
        server.sdist("kernel", "1.0", code=f"GREETING = '{uuid.uuid4()}'\n"),
        server.wheel("kernel", "1.0"),
    )
    commit(server.folder / "energon", static(source_files("energon", "1.0"), "energon"))
    write_files(app.folder / "ours/member", static(source_files("member", "1.0"), "member"))
    pyproject = f"""
        [project]
        name = "ours"
        version = "1"
        dependencies = ["torch", "launcher", "energon", "member"]
        optional-dependencies.fast = ["kernel"]
        [dependency-groups]
        test = ["tests"]
        [tool.uv]
        override-dependencies = ["urls>=2.6"]
        workspace.members = ["member"]
        sources.energon = {{git = "{server.address}/energon/.git"}}
        sources.member = {{workspace = true}}
    """
    write_files(app.folder / "ours", {"pyproject.toml": pyproject})
    env = {"PATH": os.environ["PATH"], "UV_DEFAULT_INDEX": server.url, "UV_NO_CACHE": "1"}
    subprocess.run(
        [find_uv_bin(), "lock"], cwd=app.folder / "ours", env=env, check=True, timeout=120
    )
    server.wheel("launcher", "0.8")
    build = {"packages": "kernel", "isolation": "false", "apt": "jq", "env": {"FLAVOUR": "mint"}}
    app(
        [{"pip": {"project": "ours", "extras": "fast", "groups": "test"}, "build": build}],
        base="cpu",
    )

    checks = checks_of(kiln("build", "test", "--json", *only(["requirements-are-met"])))

    assert kiln.added(own_name) == {
        **dict.fromkeys(("energon", "member", "kernel", "tests"), "1.0"),
        "launcher": "0.7",
        "urls": "2.6",
    }
    [section] = kiln.lock(own_name).sections
    assert {each.name for each in section.added if each.build} == {"energon", "member", "kernel"}
    script = "import kernel, member, shutil; print(*(m.BUILT['flavour'] for m in (kernel, member)), shutil.which('jq'))"
    assert run_in(app.image, "python3", "-c", script).split() == ["mint", "None", "None"]
    assert checks["requirements-are-met"]["status"] == "passed"
    results = json.loads((kiln.root / f"build/{own_name}/default/results/image.json").read_text())
    assert results["packages"]["overridden"] == [
        {"package": "launcher", "needs": "urls<2", "has": "2.6"}
    ]


def static(files, name):
    """With metadata that uv can read without a build."""
    return files | {
        "pyproject.toml": f'{files["pyproject.toml"]}[project]\nname = "{name}"\nversion = "1.0"\n'
    }


def test_an_override_excuses_only_what_it_recorded(app, kiln, server):
    server.wheel("launcher", "0.7", ["urls<2", "other"]), server.wheel("urls", "2.6")
    server.wheel("other", "1.0")
    app([{"pip": "launcher", "overrides": "urls>=2.6"}, {"uninstall": "other"}])

    check = checks_of(kiln("build", "test", "--json", *only(["requirements-are-met"]), status=1))

    message = check["requirements-are-met"]["message"]
    assert ("needs other" in message, "needs urls" in message) == (True, False)


def test_a_source_build_has_its_apt_packages(app, kiln, server):
    files = source_files("kernel", "1.0", code=f"GREETING = '{uuid.uuid4()}'\n")
    write_files(
        app.folder / "kernel",
        files | {"backend.py": f"import shutil; assert shutil.which('jq')\n{files['backend.py']}"},
    )
    app([{"pip": "./kernel", "build": {"apt": "jq"}}], base="cpu")

    kiln("build")


@pytest.fixture
def tools(docker, registry, engine, tmp_path):
    """Pushes an image without a shell, as uv's is, and leaves the engine without it."""
    reference = f"{registry}/{uuid.uuid4().hex[:8]}/tools:1"

    def push(text):
        write_files(
            tmp_path / "root",
            {"uv": text, "share/a.txt": "a", "share/deep/b.txt": "b", "share/c.md": ""},
        )
        (tmp_path / "root/uv").chmod(0o750)
        subprocess.run(["tar", "cf", "../root.tar", "."], cwd=tmp_path / "root", check=True)
        docker("import", tmp_path / "root.tar", reference)
        docker("push", reference)
        engine.untag(reference)
        return reference

    return push


def test_files_from_another_image_with_owners_patterns_ports_and_volumes(
    app, kiln, tools, engine, run_in, own_name
):
    write_files(app.folder, {"conf/a.yaml": "", "conf/deep/b.yaml": "", "conf/c.txt": ""})
    image = tools("first")
    steps = [
        {"run": "echo team:x:1234:77::/:/bin/sh >> /etc/passwd"},
        {"copy": {"image": image, "from": "/uv", "to": "/opt/bin/"}},
        {"copy": {"image": image, "from": "/share/**/*.txt", "to": "/opt/share", "owner": "5:6"}},
        {"copy": {"from": "conf/**/*.yaml", "to": "/opt/conf", "owner": "team"}},
    ]
    app(steps, expose="7860 53/udp", volumes=["/data"])
    listing = "import pathlib\nfor p in sorted(pathlib.Path('/opt').rglob('*')): s = p.stat(); print(p, s.st_uid, s.st_gid, oct(s.st_mode)[-3:])"

    kiln("build")

    assert run_in(app.image, "python3", "-c", listing).splitlines() == [
        *("/opt/bin 0 0 755", "/opt/bin/uv 0 0 750"),
        *("/opt/conf 1234 77 755", "/opt/conf/a.yaml 1234 77 644"),
        *("/opt/conf/deep 1234 77 755", "/opt/conf/deep/b.yaml 1234 77 644"),
        *("/opt/share 5 6 755", "/opt/share/a.txt 5 6 644"),
        *("/opt/share/deep 5 6 755", "/opt/share/deep/b.txt 5 6 644"),
    ]
    runtime = engine.config(app.image).runtime
    assert (set(runtime["ExposedPorts"]), set(runtime["Volumes"])) == (
        {"7860/tcp", "53/udp"},
        {"/data"},
    )
    tools("second")
    kiln("build", "--locked", "--force")
    assert run_in(app.image, "cat", "/opt/bin/uv") == "first"
    kiln("lock", "--upgrade", "build")
    assert run_in(app.image, "cat", "/opt/bin/uv") == "second"

    app([{"copy": {"image": image, "from": "/share/*.so", "to": "/opt"}}])
    assert "Nothing in the other image matches *.so" in kiln("build", status=1).err
    app([{"copy": {"from": "conf", "to": "/opt", "owner": "absent"}}])
    assert "The image has no absent" in kiln("build", status=1).err


def test_a_review_lists_the_package_changes_of_what_a_branch_touches(
    app, kiln, server, small_base, own_name
):
    server.wheel("one", "1.0"), server.wheel("one", "2.0"), server.wheel("two", "1.0")
    app([{"pip": "one<2"}])
    kiln.spec(f"parent: {own_name}", f"{own_name}-child")
    kiln.spec(f"base: {small_base}\ncertify: cpu", f"{own_name}-apart")
    kiln("lock")
    since = f"--since={commit(kiln.root, {'.gitignore': 'build/'})}"
    assert "No image is touched" in kiln("review", since).out
    app([{"pip": "one two"}, {"pip": "one>=2"}])

    assert "no current lock" in kiln("review", since, "--small", status=1).out
    stale = kiln("review", since, "--summary=build/summary.md", status=1)

    summary = (kiln.root / "build/summary.md").read_text()
    assert summary.count("| one | 1.0 | 2.0 |\n| two | - | 1.0 |") == 2
    assert ("apart" in summary, "and commit the lock" in stale.err) == (False, True)
    assert "| two | - | 1.0 |" in kiln("review", since, "--small").out
    assert "no history in common" in kiln("review", "--since=absent", status=2).err
