"""A project's dependencies, overrides, and wheels alone, with the real uv."""

import os
import subprocess

import pytest
from uv import find_uv_bin

from tests.support.locking import TORCH, added, refusal
from tests.support.packages import metadata, sha256, source_files, write_files
from torchkiln.errors import Failed

PYPROJECT = """
    [project]
    name = "ours"
    version = "1"
    requires-python = ">=3.10"
    dependencies = ["torch>=2.3.1", "helper", "only-on-mac; sys_platform == 'darwin'"]
    [project.optional-dependencies]
    fast = ["kernel-lib"]
    all = ["ours[fast]"]
    [dependency-groups]
    lint = ["linter"]
    dev = [{include-group = "lint"}]
"""
STEP = "pip: {project: ours, extras: all, groups: dev}"
LOCKED = {"helper": "1.0", "below": "1.0", "kernel-lib": "1.0", "linter": "1.0"}


@pytest.fixture
def project(kiln, index):
    """Gives a function that runs uv in the project, after which the index has newer releases."""
    index.wheel("torch", "2.3.1", ["nvidia-cublas"])
    for name in ("below", "kernel-lib", "linter", "only-on-mac", "nvidia-cublas"):
        index.wheel(name, "1.0")
    index.wheel("helper", "1.0", ["below", "torch"])
    folder = kiln.write("images/app/ours/pyproject.toml", PYPROJECT).parent

    def uv(*words):
        env = {"PATH": os.environ["PATH"], "UV_DEFAULT_INDEX": index.url, "UV_NO_CACHE": "1"}
        if words:
            subprocess.run([find_uv_bin(), *words], cwd=folder, env=env, check=True, timeout=120)
        index.wheel("helper", "2.0", ["below"]), index.wheel("below", "2.0")

    uv.folder = folder
    return uv


def test_a_uv_lock_gives_the_versions_and_the_base_keeps_its_torch(lock, project, capsys):
    project("lock")

    assert added(lock([STEP])) == LOCKED
    assert f"asks for torch>=2.3.1, and gets the base's {TORCH}" in capsys.readouterr().err
    assert added(lock(["pip: {project: ours}", "pip: linter"])).keys() == {
        "helper",
        "below",
        "linter",
    }


def test_a_pylock_gives_them_too(lock, project):
    project("export", "--all-extras", "--output-file=pylock.toml", "--quiet")
    (project.folder / "uv.lock").unlink()

    assert added(lock([STEP])) == LOCKED


def test_without_a_lock_the_newest_are_taken(lock, project):
    project()

    assert added(lock([STEP])) == LOCKED | {"helper": "2.0", "below": "2.0"}


def test_a_file_that_the_projects_lock_does_not_know_is_refused(lock, project, index):
    wheel = index.wheel("below", "1.0")
    text = f'[[packages]]\nname = "below"\nversion = "1.0"\nwheels = [{{hashes = {{sha256 = "{sha256(wheel)}"}}}}]\n'
    rest = "".join(
        f'[[packages]]\nname = "{name}"\nversion = "1.0"\n' for name in ("helper", "torch")
    )
    marked = (
        '[[packages]]\nname = "linter"\nversion = "9"\nmarker = "\'lint\' in dependency_groups"\n'
    )
    (project.folder / "pylock.toml").write_text(text + rest + marked)
    assert added(lock(["pip: [linter]", "pip: {project: ours}"])).keys() == {
        "helper",
        "below",
        "linter",
    }

    index.wheel("below", "1.0", code="another = 1")

    assert "which is not listed here" in refusal(lock, ["pip: {project: ours}"], kind=Failed)


def test_requirements_that_setuptools_reads_from_a_file(lock, project, kiln):
    kiln.write("images/app/ours/needs.txt", "# Ours.\nlinter\ntorch==2.9\n")
    dynamic = 'dynamic = ["dependencies"]\n[tool.setuptools.dynamic]\ndependencies = {file = ["needs.txt"]}'
    kiln.write("images/app/ours/pyproject.toml", f'[project]\nname = "ours"\n{dynamic}')

    assert added(lock(["pip: {project: ours}"])) == {"linter": "1.0"}


def test_a_source_that_uv_is_told_of_is_not_taken_from_the_index(lock, project, index, kiln):
    url = index.url_of(index.wheel("private", "0.1"))
    index.wheel("private", "9.0")
    sources = f'dependencies = ["private"]\n[tool.uv.sources]\nprivate = {{url = "{url}"}}'
    kiln.write("images/app/ours/pyproject.toml", f'[project]\nname = "ours"\n{sources}')

    assert added(lock(["pip: {project: ours}"])) == {"private": "0.1"}


@pytest.mark.parametrize(
    ("step", "edit", "message"),
    [
        ("pip: {project: ours, extras: fats}", None, "no extra `fats`.\nDid you mean `fast`?"),
        ("pip: {project: .}", None, "is not a folder with a pyproject.toml"),
        ("{pip: {project: ours}, build: {isolation: false}}", None, "would compile every"),
        (STEP, ('"helper"', '"helper", "new"'), "uv.lock has no new, which the project needs"),
        (STEP, ("[project]", "[project"), "This is not TOML"),
        (STEP, ('lint = ["linter"]', "lint = [1]"), "not laid out as the standards say"),
        (STEP, ('lint = ["linter"]', 'lint = "linter"'), "must be a list, as in ['linter']"),
        (STEP, ('">=3.10"', '">=3.10.13"'), "is for Python >=3.10.13, and the base has 3.10.12"),
    ],
)
def test_what_is_wrong_with_a_project_is_named(lock, project, step, edit, message):
    project("lock")
    file = project.folder / "pyproject.toml"
    file.write_text(file.read_text().replace(*edit or ("", "")))

    assert message in refusal(lock, [step])


@pytest.fixture
def held(index):
    index.wheel("launcher", "0.7", ["urls<2"])
    index.wheel("urls", "1.26"), index.wheel("urls", "2.6")


def test_an_override_beats_a_dependencys_bound_and_is_recorded(lock, held):
    [section] = lock(["{pip: launcher, overrides: urls>=2.6}"])

    assert (section.versions["urls"], section.overrides) == ("2.6", ["urls>=2.6"])
    assert [(o.package, o.needs, o.has) for o in section.overridden] == [
        ("launcher", "urls<2", "2.6")
    ]


def test_an_override_beats_an_installed_packages_bound_and_holds_in_later_steps(lock, held, index):
    assert "insist with `overrides" in refusal(lock, ["pip: arrow>=20"])
    [section] = lock(["{pip: arrow, overrides: arrow>=20}"])
    assert [(o.package, o.has) for o in section.overridden] == [("frames", "20.0")]

    index.wheel("late", "1.0", ["urls<2"])
    assert "late needs urls<2, but images/app/image.yaml:4 asks for urls>=2.6" in refusal(
        lock, ["{pip: launcher, overrides: urls>=2.6}", "pip: late"]
    )


def test_an_override_may_accept_the_bases_torch_and_cannot_replace_it(lock, index):
    index.wheel("strict", "1.0", ["torch==2.3.1"])

    [section] = lock(["{pip: strict, overrides: torch}"])

    assert (added([section]), section.overridden[0].has) == ({"strict": "1.0"}, TORCH)
    assert "would replace the base's own" in refusal(
        lock, ["{pip: strict, overrides: torch==2.3.1}"]
    )


@pytest.mark.parametrize("option", ["--only-binary=:all:", "--only-binary other,lib"])
def test_only_binary_takes_the_newest_that_has_a_wheel(lock, index, option):
    index.wheel("lib", "1.0"), index.sdist("lib", "2.0")

    assert added(lock([f'pip: [lib, "{option}"]'])) == {"lib": "1.0"}


@pytest.mark.parametrize(
    ("name", "command"), [("poetry.lock", "poetry export"), ("pdm.lock", "pdm export")]
)
def test_a_lock_that_is_not_read_is_refused_with_its_export(lock, project, name, command):
    (project.folder / name).write_text("")

    assert f"Run `{command}" in refusal(lock, [STEP])


def test_a_project_that_would_install_nothing_is_refused(lock, kiln):
    kiln.write("images/app/ours/pyproject.toml", "[tool.ruff]\nline-length = 100")

    assert "declares no dependencies" in refusal(lock, ["pip: {project: ours}"])


def test_the_backends_requirements_are_those_of_the_named_extras(lock, kiln, project):
    needs = [
        "torch>=9",
        "linter",
        'ours[fast]; extra == "all"',
        'kernel-lib; os_name == "posix" and extra == "fast"',
        'only-on-mac; sys_platform == "darwin" and extra == "fast"',
        'helper; extra == "other"',
    ]
    write_files(project.folder, source_files("ours", "1.0"))
    (project.folder / "METADATA").write_text(metadata("ours", "1.0", needs, ["all", "fast"]))

    sections = lock(["pip: {project: ours, extras: all}"])

    assert added(sections) == {"linter": "1.0", "kernel-lib": "1.0"}
    assert "Did you mean `fast`?" in refusal(lock, ["pip: {project: ours, extras: fats}"])
