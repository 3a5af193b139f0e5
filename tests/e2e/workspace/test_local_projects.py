"""Local projects with real backends, wheels that follow what they were built with, and old locks."""

import json
import uuid

import pytest

from tests.support.packages import serve_index, source_files, write_files, write_tar

SETUP = "from setuptools import setup\nsetup(name='ours', version='1', py_modules=['ours'], install_requires=open('needs.txt').read().split(), extras_require={'fast': ['iniconfig']})\n"
BACKENDS = {
    "setup.py": {"setup.py": SETUP, "needs.txt": "six", "pyproject.toml": "[tool.ruff]\n"},
    "setup.cfg": {
        "setup.cfg": "[metadata]\nname = ours\nversion = 1\n[options]\ninstall_requires = six\n[options.extras_require]\nfast = iniconfig\n"
    },
    "poetry": {
        "pyproject.toml": '[tool.poetry]\nname = "ours"\nversion = "1"\ndescription = ""\nauthors = []\n'
        '[tool.poetry.dependencies]\npython = "^3.10"\nsix = "^1.10"\niniconfig = {version = "*", optional = true}\n'
        '[tool.poetry.extras]\nfast = ["iniconfig"]\n'
    },
}


@pytest.fixture
def app(kiln, small_base, own_name):
    def write(*steps):
        kiln.spec(json.dumps({"base": small_base, "certify": "cpu", "steps": steps}), own_name)

    write.folder, write.image = kiln.root / "images" / own_name, f"torchkiln/{own_name}:default"
    write.lock = write.folder / "default.lock.json"
    return write


@pytest.mark.parametrize(
    "backend",
    ["poetry", *(pytest.param(n, marks=pytest.mark.slow) for n in ("setup.py", "setup.cfg"))],
)
def test_a_projects_dependencies_are_read_by_its_backend(app, kiln, own_name, backend):
    write_files(app.folder / "ours", {"ours.py": "", **BACKENDS[backend]})
    app({"pip": {"project": "ours", "extras": "fast"}})

    kiln("lock")

    assert kiln.added(own_name).keys() == {"six", "iniconfig"}


def test_an_edit_needs_a_new_lock_only_if_it_changes_the_dependencies(app, kiln, run_in):
    project = write_files(app.folder / "ours", source_files("ours", "1.0"))
    app({"pip": "./ours"})
    kiln("build")
    stored, greeting = app.lock.read_text(), str(uuid.uuid4())

    write_files(project, {"module.py": f"GREETING = '{greeting}'\n"})
    kiln("lock", "build", "--locked")

    assert (
        run_in(app.image, "python3", "-c", "import ours; print(ours.GREETING)").strip() == greeting
    )
    assert app.lock.read_text() == stored
    write_files(project, source_files("ours", "1.0", ["six"]))
    assert "ours: it now needs six" in kiln("build", "--locked", status=1).err
    assert kiln("status", "--json").json[0]["lock"] == "stale"


@pytest.mark.slow
def test_a_wheel_is_built_again_when_a_package_that_it_used_has_moved(app, kiln, server, run_in):
    for version in ("1.0", "2.0"):
        server.wheel("used", version), server.wheel("unused", version)
    files = source_files("kernel", "1.0", code=f"NONCE = '{uuid.uuid4()}'\n")
    files["backend.py"] += "\nimport used\nos.environ['FLAVOUR'] = used.VERSION"
    write_files(app.folder / "kernel", files)

    def built(first, *later):
        steps = [{"pip": each, "indexes": server.url} for each in (first, *later)]
        app(steps[0], {"pip": "./kernel", "build": {"isolation": "false"}}, *steps[1:])
        kiln("build")
        script = "import json, kernel; print(json.dumps(kernel.BUILT))"
        return json.loads(run_in(app.image, "python3", "-c", script))

    first = built("used==1.0 unused==1.0")
    assert first["flavour"] == "1.0"
    assert built("used==1.0 unused==2.0") == first
    assert built("used==2.0 unused==1.0")["flavour"] == "2.0"
    assert built("used==1.0 unused==1.0", "used==2.0")["flavour"] == "2.0"
    assert built("used==1.0") == first


@pytest.mark.slow
def test_a_child_cannot_move_a_library_from_under_a_compiled_package(app, kiln, server, own_name):
    for version in ("1.0", "2.0"):
        server.wheel("engine", version, files={"engine_c/api.h": "", "engine_c/libengine.so": ""})
    files = source_files("kernel", "1.0")
    files["backend.py"] += "\nimport engine\nopen(engine.__file__[:-3] + '_c/api.h').read()"
    write_files(app.folder / "kernel", files)
    compiled = {"pip": f"../{own_name}/kernel", "build": {"isolation": "false"}}
    app({"pip": "engine==1.0", "indexes": server.url}, compiled)

    def build_child(*steps, status):
        kiln.spec(json.dumps({"parent": own_name, "steps": steps}), f"{own_name}-child")
        return kiln("build", "--image", f"{own_name}-child", status=status).err

    said = build_child({"pip": "engine==2.0"}, status=1)
    assert "moves engine to 2.0, and kernel is compiled against engine 1.0" in said
    build_child({"pip": "engine==2.0"}, compiled, status=0)


@pytest.mark.slow
def test_a_build_that_needs_pkg_resources_gets_advice_that_works(app, kiln, server):
    setup = "import pkg_resources, setuptools\nsetuptools.setup(name='legacy', version='1')"
    write_tar(server.folder / "simple/legacy/legacy-1.tar.gz", {"legacy-1/setup.py": setup})
    step = {"pip": ["legacy", "six"], "indexes": server.url}
    app(step)
    cure = '`build: {packages: [legacy], requires: ["setuptools<81"]}`'
    assert cure in kiln("lock", status=1).err
    app(step | {"build": {"packages": ["legacy"], "requires": ["setuptools<81"]}})
    kiln("lock")


@pytest.mark.slow
def test_a_released_lock_is_refused_only_if_it_breaks_its_own_spec(
    app, kiln, server, last_release, tmp_path
):
    for version in ("1.0", "2.0"):
        server.wheel("core", version), server.wheel("stubs", version, [f"core>={version}"])
    server.wheel("client", "1.0", ["core<1"]), server.wheel("inner", "9.0")
    kiln.env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": server.url}
    kiln.env |= {"PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}
    write_files(app.folder / "ours", source_files("ours", "1.0"))
    write_files(app.folder / "plain", {"pyproject.toml": "[tool.ruff]", "setup.py": SETUP})

    def said(*steps, status=1):
        app(*steps)
        app.lock.unlink(missing_ok=True)
        last_release.at(kiln)("lock")
        return kiln("lock", "--locked", status=status).err

    with serve_index(tmp_path / "private") as private:
        private.wheel("inner", "1.0"), private.wheel("tool", "1.0")
        assert f"inner must come from {private.url}" in said(
            {"pip": "inner", "indexes": private.url}
        )
        kiln("lock")
        assert "inner-1.0" in app.lock.read_text()
        said(
            {"pip": "core==1.0 tool ./ours", "indexes": private.url}, {"pip": "core==2.0"}, status=0
        )
        write_files(app.folder / "ours", {"module.py": "# A comment.\n"})
        kiln("lock", "--locked")
    steps = [{"pip": "core==1.0"}, {"pip": "client", "overrides": "core"}, {"pip": "stubs"}]
    assert "asks for core==1.0, and it has core 2.0" in said(*steps)
    assert "it lacks the dependencies that plain declares" in said({"pip": {"project": "plain"}})
