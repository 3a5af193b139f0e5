"""Locks over time, source builds, and the wheel store."""

import json
import re
import time
import uuid

import pytest

from tests.support.certifying import only
from tests.support.packages import commit, source_files, write_files, write_wheel
from torchkiln.spec.settings import load_settings

IMAGE = "torchkiln/app:default"


@pytest.fixture
def app(kiln, server):
    """A workspace whose only index is `server`."""
    kiln.spec("base: cpu\nsteps: [uninstall: pip]")
    kiln("build")  # puts uv into the store, from the machine's real index
    kiln.env |= {
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_FIND_LINKS": "",
        "PIP_INDEX_URL": server.url,
        "PIP_EXTRA_INDEX_URL": "",
    }
    (kiln.root / "images/app/default.lock.json").unlink()
    return kiln


@pytest.fixture
def unique():
    """Code that no store and no build cache has seen."""
    return f"GREETING = 'hello'\nNONCE = '{uuid.uuid4()}'\n"


@pytest.fixture
def module_of(run_in):
    def read(name):
        script = f"import json, {name} as m; print(json.dumps([m.GREETING, m.BUILT]))"
        greeting, built = json.loads(run_in(IMAGE, "python3", "-c", script))
        return built | {"greeting": greeting}

    return read


def test_a_stale_lock_is_renewed_keeping_its_pins_or_refused_under_locked(app, server):
    server.wheel("one", "1.0"), server.wheel("two", "1.0")
    app.spec("base: cpu\nsteps: [pip: one two]")
    assert "default.lock.json is missing" in app("build", "--locked", status=1).err
    app("lock")
    server.wheel("one", "2.0"), server.wheel("two", "2.0"), server.wheel("three", "2.0")
    app.spec(
        "# Only the layout has changed.\nbase: cpu\nsteps:\n  - pip: [one, two]\n  - run: 'true'"
    )
    app("lock", "--locked")
    app.spec("base: cpu\nsteps: [pip: one two three]")
    assert "is out of date with images/app/image.yaml" in app("build", "--locked", status=1).err
    app("lock")
    assert app.added() == {"one": "1.0", "two": "1.0", "three": "2.0"}
    app("lock", "--upgrade-package", "One")
    assert app.added() == {"one": "2.0", "two": "1.0", "three": "2.0"}
    assert re.search(r"two +2.0 +1.0", app("lock", "--upgrade").out)
    assert "takes a package's name" in app("lock", "--upgrade-package", "one==1.0", status=2).err
    assert set(app.added().values()) == {"2.0"}
    assert "brings in four" in app("lock", "--upgrade-package", "four", status=2).err


def test_a_childs_lock_builds_on_its_parents_and_goes_stale_with_it(app, server):
    server.wheel("core", "1.0"), server.wheel("plugin", "1.0", ["core"])
    app.spec("base: cpu\nsteps: [pip: core]")
    app.spec("parent: app\nsteps: [pip: plugin]", "child")
    app("lock", "--image", "child")
    assert (app.added("child"), app.lock("child").sections[0].relies_on) == (
        {"plugin": "1.0"},
        {"core": "1.0"},
    )
    server.wheel("core", "2.0")
    app("lock", "--upgrade", "--image", "app")
    assert [each["lock"] for each in app("status", "--json").json] == ["current", "stale"]


def test_lock_shows_its_choices_and_strict_refuses_a_held_back_package(app, server):
    server.wheel("server", "0.2"), server.wheel("server", "0.35", ["torch==9"])
    server.wheel("data", "1.0", ["fsspec<2026"]), server.wheel("fsspec", "2025.1")
    app.spec("base: cpu\nsteps: [pip: server data]")
    refused = app("lock", "--strict", status=1).err
    assert "server 0.2 was chosen, and the newest is 0.35" in refused
    assert not (app.root / "images/app/default.lock.json").exists()
    for finished in (app("lock"), app("lock")):
        assert finished.err.count("server 0.2 was chosen") == 1
        assert re.search(r"server +0.2 +0.35 +server==0.35 needs torch==9", finished.out)
        assert re.search(r"data +1.0\n", finished.out)
        assert re.search(r"fsspec +2025.1 +2026.9.0", finished.out)
    app("lock", "--strict", "--locked", status=1)
    file = app.root / "images/app/default.lock.json"
    file.write_text(stored := as_first_released(file.read_text()))
    app("lock", "--locked")
    app("lock", "--strict", "--locked", status=1)
    assert file.read_text() == stored
    app.spec("base: cpu\nsteps: [pip: server<=0.2 data]")
    assert "was chosen" not in app("lock", "--strict").err


def as_first_released(text):
    """Without the keys that a lock may lack."""
    lock = json.loads(text)
    del lock["entries"]
    for section in lock["sections"]:
        del section["asked"], section["held_back"]
    return json.dumps(lock)


@pytest.mark.parametrize(
    ("lost", "form"), [("plugin", str), ("core", str), ("plugin", as_first_released)]
)
def test_a_lock_that_has_lost_an_entry_is_not_current(app, server, lost, form):
    server.wheel("core", "1.0"), server.wheel("plugin", "1.0", ["core"])
    app.spec("base: cpu\nsteps: [pip: plugin]")
    app("lock")
    file = app.root / "images/app/default.lock.json"
    lock = json.loads(form(whole := file.read_text()))
    [section] = lock["sections"]
    section["added"] = [each for each in section["added"] if each["name"] != lost]
    file.write_text(json.dumps(lock))
    assert app("status", "--json").json[0]["lock"] == "stale"
    assert "default.lock.json has lost" in app("build", "--locked", status=1).err
    app("lock")
    assert file.read_text() == whole


def test_pure_python_source_is_locked_without_building_the_earlier_steps(app, server, unique):
    server.sdist("pure", "1.0", code=unique)
    app.spec("base: cpu\nsteps: [run: exit 7, pip: pure]")
    app("lock")
    assert app.added() == {"pure": "1.0"}


@pytest.mark.parametrize("file", ["kernel.cpp", "backend.py"])
def test_a_source_package_that_needs_the_earlier_steps_gets_them(app, unique, file):
    files = source_files("needy", "1.0", code=unique)
    if file == "backend.py":
        files[file] += "open('/opt/made')"
    else:
        files[file] = ""
    files["backend.py"] += (
        "\nif os.path.exists('/opt/made'): open('METADATA', 'a').write('Provides-Extra: saw\\n')"
    )
    write_files(app.root / "images/app/needy", files)
    app.spec("base: cpu\nsteps: [run: touch /opt/made, pip: ./needy]")
    app("lock")
    assert set(app.lock().sections[0].added[0].build.extras) == {"saw"}


@pytest.mark.slow
def test_ngcs_triton_meets_a_requirement_and_makes_way_for_a_newer_one(app, server, run_in):
    app.write(
        "images/vendor/image.yaml",
        f"base: cpu\nsteps: [pip: ./{write_wheel(app.root / 'images/vendor', 'pytorch-triton', '3.3.0').name}]",
    )
    app("build", "--image", "vendor")
    server.wheel("triton", "3.8.0"), server.wheel("kernels", "1.0", ["triton>=3"])
    app.spec("base: torchkiln/vendor:default\ncertify: cpu\nsteps: [pip: kernels]")
    checks = only(["requirements-are-met", "packages-match-lock", "base-is-untouched"])
    app("build", "test", "--image", "app", *checks)
    assert app.added() == {"kernels": "1.0"}
    app.spec(
        "base: torchkiln/vendor:default\ncertify: cpu\nreplace: triton\nsteps: [pip: triton>3.5]"
    )
    app("build", "test", "--image", "app", *checks)
    assert re.findall(r"\S*triton", run_in(IMAGE, "pip", "list")) == ["triton"]


def test_a_filled_store_needs_no_index_and_a_changed_wheel_is_refused(app, server, unique, run_in):
    wheel = server.wheel("one", "1.0", code=unique)
    server.sdist("two", "1.0", code=unique)
    app.spec("base: cpu\nsteps: [pip: one two]")
    app("lock")
    server.requests.clear()
    app("build", "--locked", TORCHKILN_BUILD_NETWORK="none")
    assert server.requests == []
    assert run_in(IMAGE, "python3", "-c", "import one, two; print(one.VERSION)") == "1.0\n"

    stored = (
        load_settings(app.root).home
        / "store/files"
        / app.lock().sections[0].added[0].origin.sha256
        / wheel.name
    )
    stored.write_bytes(server.wheel("one", "1.0", code="TAMPERED = 1").read_bytes())
    app.spec("base: cpu\nsteps: [pip: one two, env: {AGAIN: 1}]")
    assert re.search(
        r"one-1.0.*has the SHA-256 \w+, but \w+ was expected",
        app("build", "--locked", status=1).err,
    )
    server.wheel("one", "1.0", code=unique)
    app("build", "--locked")


@pytest.mark.slow
def test_a_source_build_takes_its_options_and_is_done_once(app, server, unique, module_of, run_in):
    server.sdist("kernel", "1.0", ["runtime"], code=unique, tools=["torch==1.0"])
    for name in ("kernel", "runtime", "generator", "one", "two"):
        server.wheel(name, "1.0")
    app.write(
        "images/app/fix.patch",
        f"--- a/module.py\n+++ b/module.py\n@@ -1,2 +1,2 @@\n-GREETING = 'hello'\n+GREETING = 'patched'\n {unique.splitlines()[1]}\n",
    )
    spec = """
        base: cpu
        steps:
          - pip: {other}
          - pip: kernel
            build:
              isolation: {isolation}
              requires: generator
              env: {{FLAVOUR: {flavour}}}
              config_settings: {{fast: yes}}
              patches: fix.patch
    """
    app.spec(spec.format(other="one", flavour="mint", isolation="true"))
    assert "`build: {isolation: false}`" in app("lock", status=2).err
    app.spec(spec.format(other="one", flavour="mint", isolation="false"))
    app("build")
    first = module_of("kernel")
    assert first | {"at": 0} == {
        "at": 0,
        "flavour": "mint",
        "settings": {"fast": "yes"},
        "isolated": False,
        "greeting": "patched",
    }
    assert app.added() == {"kernel": "1.0", "runtime": "1.0", "one": "1.0"}
    assert "generator" not in run_in(IMAGE, "pip", "list")

    app.spec(spec.format(other="two", flavour="mint", isolation="false"))
    app("build")
    assert module_of("kernel") == first
    # As long as "mint", so the new wheel has the name and the size of the one before.
    app.spec(spec.format(other="two", flavour="lime", isolation="false"))
    app("build")
    assert module_of("kernel")["flavour"] == "lime"


@pytest.mark.slow
def test_a_git_requirement_stays_at_its_commit(app, server, unique, module_of):
    files = {f"sub/{name}": text for name, text in source_files("tool", "1.0", code=unique).items()}
    first = commit(repository := server.folder / "tool", files)
    server.login = "ci:git-password"
    url = f"git+{server.address.replace('//', '//ci:${PASSWORD}@')}/tool/.git@main#subdirectory=sub"
    app.env["PASSWORD"] = "git-password"
    app.spec(f"base: cpu\nsteps:\n  - pip: '{url}'")
    app("lock")
    second = commit(repository, {"sub/module.py": "GREETING = 'newer'\n"})
    app.spec(f"base: cpu\nsteps:\n  - pip: '{url}'\n  - uninstall: pip")
    app("build")
    assert app.lock().sections[0].added[0].origin.commit == first
    assert module_of("tool")["greeting"] == "hello"
    assert module_of("tool")["isolated"]
    app("lock", "--upgrade-package", "tool", "build")
    assert app.lock().sections[0].added[0].origin.commit == second
    assert module_of("tool")["greeting"] == "newer"
    assert "git-password" not in app.lock().dump()


def test_a_source_that_does_not_build_names_its_step(app):
    write_files(
        app.root / "images/app/lib",
        source_files("lib", "1.0") | {"backend.py": "print('no nvcc here'); 1 / 0"},
    )
    app.spec("base: cpu\nsteps:\n  - pip: ./lib")
    error = app("lock", status=1).err
    assert "image.yaml:3: Building the metadata of ./lib failed" in error
    assert "no nvcc here" in error


@pytest.mark.slow
def test_two_builds_at_once_and_a_kill_corrupt_nothing(app, server, unique, module_of):
    server.sdist("slow", "1.0", code=unique)
    write_wheel(server.folder / "simple/big", "big", "1.0", code=unique + "#" * 20_000_000)
    app.spec("base: cpu\nsteps: [pip: slow big]")
    for moment in ("big-1.0", "Building the metadata", "Building the wheel", "The `pip` step"):
        with app.start("build", "--verbose") as doomed:
            if moment.startswith("big"):
                while (
                    not any(moment in request for request in server.requests)
                    and doomed.poll() is None
                ):
                    time.sleep(0.005)
            else:
                assert any(moment in line for line in doomed.stderr)
            doomed.kill()
    with app.start("build") as one, app.start("build") as other:
        errors = one.communicate(timeout=600)[1] + other.communicate(timeout=600)[1]
    assert (one.returncode, other.returncode) == (0, 0), errors
    assert errors.count("is up to date") >= 1
    assert app.added() == {"big": "1.0", "slow": "1.0"}
    assert module_of("slow")["greeting"] == "hello"
    app("test", "--only", "packages-match-lock")
