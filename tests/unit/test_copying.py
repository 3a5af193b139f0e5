"""What a `copy` step takes from the workspace. tests/e2e/test_private.py builds such steps."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.packages import commit, git, write_files
from torchkiln.build.inputs import input_files
from torchkiln.errors import BadInput
from torchkiln.spec.ignoring import Ignores
from torchkiln.spec.workspace import Workspace


def step_of(root):
    return Workspace(root).select("app")[0].steps[0]


@pytest.fixture
def app(kiln):
    (folder := kiln.root / "images/app").mkdir()
    return folder


@pytest.fixture
def copied(kiln, tmp_path):
    """The files that a step with this `from` puts into the build context, with their text."""

    def copy(source):
        kiln.spec(json.dumps({"base": "cpu", "steps": [{"copy": {"from": source, "to": "/x"}}]}))
        shutil.rmtree(context := tmp_path / "context", ignore_errors=True)
        step_of(kiln.root).write_files(context, None)
        return {
            str(path.relative_to(context / "files")): (
                f"-> {path.readlink()}" if path.is_symlink() else path.read_text("latin-1")
            )
            for path in (context / "files").rglob("*")
            if path.is_symlink() or path.is_file()
        }

    return copy


def touch(folder, names):
    write_files(folder, dict.fromkeys(names.split(), ""))


@pytest.mark.parametrize("git_is", ["in use", "unused", "missing"])
def test_what_any_ignore_file_lists_is_left_out_and_named(kiln, app, copied, git_is, monkeypatch):
    kiln.write(".gitignore", ".env\n*.log\n")
    kiln.write(".dockerignore", "**/kaggle.json\n")
    ignore_files = {"deep/.gitignore": "!kept.log\n/out/\n", ".dockerignore": "docs\n!docs/a.md"}
    write_files(app / "src", ignore_files)
    touch(app / "src", ".env a.py a.log deep/kaggle.json deep/kept.log deep/out/x out/x")
    touch(app / "src", "docs/a.md docs/b.md")
    if git_is != "unused":
        commit(kiln.root, {})
    if git_is == "missing":
        monkeypatch.setenv("PATH", "")
    assert copied("src").keys() == {*ignore_files, "a.py", "deep/kept.log", "out/x", "docs/a.md"}
    assert step_of(kiln.root).omissions() == (
        "images/app/image.yaml:1: `copy` leaves out what is ignored: .env, a.log, "
        "deep/kaggle.json, deep/out/, docs/b.md. To copy one, name it in a step of its own."
    )
    watched = input_files(Workspace(kiln.root).select("app")[0])
    assert {app / "src/a.py", app / "src/a.log"} & {*watched} == {app / "src/a.py"}


def test_a_clean_clone_gives_the_same_image(kiln, app, copied, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(write_files(tmp_path / "me", {"git/ignore": "*~"})))
    touch(app / "src", "a.py a.py~ mine.txt logs/1.log logs/2.log vendor/b.log vendor/c.log out/x")
    touch(app / "src", "gone/__pycache__/a.pyc")
    (app / "src/latest").symlink_to("out")
    git(kiln.root, "init", "--quiet")
    write_files(kiln.root, {".git/info/exclude": "mine.txt\n*~\n"})
    git(kiln.root, "add", "images/app/src/vendor/b.log")
    kiln.write(".gitignore", "*.log\nout/\n__pycache__\n")
    copied("src")
    commit(kiln.root, {})
    write_files(kiln.root, {".git/info/exclude": "mine.txt\n"})
    git(tmp_path, "clone", "--quiet", kiln.root, "clone")
    assert copied("src").keys() == {"a.py", "vendor/b.log"}
    assert step_of(kiln.root).inputs() == step_of(tmp_path / "clone").inputs()


def test_a_nested_repository_gives_what_it_tracks_and_not_its_git_folder(kiln, app, copied):
    commit(kiln.root, {".gitignore": ".env\n*.txt\n"})
    commit(app / "src/lib", {".gitignore": "token\n", "requirements.txt": ""})
    touch(app / "src", "lib/.env lib/token lib/new.py module/.git module/a.py")
    kept = {"lib/.gitignore", "lib/requirements.txt", "lib/new.py", "module/a.py"}
    assert copied("src").keys() == kept
    assert "config" in copied("src/lib/.git")


@pytest.mark.parametrize(
    ("ignored", "source", "expected"),
    [
        (".env", "data/.env", ".env"),
        (".env data/", "data", "a.bin b.bin c.json deep/d.bin"),
        (".env **/data/*", "data", "a.bin b.bin c.json deep/d.bin"),
        (".env data/", "data/*.json", "c.json"),
        (".env", "data/*", "a.bin b.bin c.json deep/d.bin"),
        ("*.bin", "data/*.bin", "a.bin b.bin"),
        ("*.bin deep/", "data/**/*.bin", "a.bin b.bin"),
        ("b.bin", "data/*.bin", "a.bin"),
        ("* !*/ !*.json", "data", "c.json"),
        ("* !*/ !*.json", "data/*", "c.json"),
    ],
)
@pytest.mark.parametrize("file", [".gitignore", ".dockerignore"])
def test_naming_what_is_ignored_takes_it_and_no_more(app, copied, file, ignored, source, expected):
    rules = ignored.split()
    if file == ".dockerignore":
        rules = [rule.replace("!", "!**/") if "!" in rule else f"**/{rule}" for rule in rules]
        rules = [rule for rule in rules if rule != "!**/*/"]
    write_files(app, {file: "\n".join(rules)})
    touch(app / "data", ".env a.bin b.bin c.json deep/d.bin")
    assert sorted(copied(source)) == expected.split()


@pytest.mark.parametrize("source", ["conf", "conf/*", "conf/**/.e*"])
def test_a_step_that_would_copy_nothing_is_refused_with_advice_that_works(app, copied, source):
    write_files(app, {".gitignore": ".env", "conf/.env": "A=1"})
    with pytest.raises(BadInput, match=r"image.yaml:1: All that .* is ignored: \.env") as error:
        copied(source)
    assert "`from: conf/.env`" in str(error.value)
    assert copied("conf/.env") == {".env": "A=1"}


def test_no_link_is_left_without_its_target(kiln, app, copied):
    write_files(kiln.root, {".gitignore": ".env", "common/a.yaml": "a", "common/.env": "private"})
    write_files(app / "src", {"lib.so.1": "lib", ".env": "private"})
    links = {
        "lib.so": "lib.so.1",
        "around": "../src/lib.so.1",
        "absolute": app / "src/lib.so.1",
        "file": "../../../common/a.yaml",
        "folder": "../../../common",
        "private": ".env",
        "also-private": "../../../common/.env",
        "shell": "/bin/sh",
    }
    for name, target in links.items():
        (app / "src" / name).symlink_to(target)
    assert copied("src") == {
        **dict.fromkeys(["lib.so.1", "around", "absolute"], "lib"),
        "lib.so": "-> lib.so.1",
        "file": "a",
        "folder/a.yaml": "a",
        "shell": "-> /bin/sh",
    }
    assert copied("src/*.so") == {"lib.so": "lib"}
    assert copied("src/*.so*") == {"lib.so": "-> lib.so.1", "lib.so.1": "lib"}


@pytest.mark.parametrize(
    ("target", "words"),
    [("../../../..", "is outside the workspace"), ("../gone", "does not exist"), ("..", "leads")],
)
def test_a_link_that_cannot_be_followed_is_refused_with_advice_that_works(
    app, copied, target, words
):
    touch(app / "src", "a.py")
    (app / "src/link").symlink_to(target)
    with pytest.raises(BadInput, match=f"images/app/src/link links to {target}, which {words}"):
        copied("src")
    write_files(app / "src", {".dockerignore": "link"})
    assert copied("src").keys() == {"a.py", ".dockerignore"}


FILES = ["a/a/a", "a/a/b.c", "a/b/A", "a/b.c", "b/a", "b/b/[a]", "b.c", "#a", "!a", "a ", "7"]
parts = st.sampled_from(
    [*"ab*?", "**", "*.c", "[ab]", "[^a]", r"\[a]", r"\#a", "#a", r"\!a", r"a\ ", "[[:digit:]]"]
)
lines = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(parts, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", " ", "\r"]),
).map("".join)
ignore_files = st.lists(lines, max_size=4).map("\n".join)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(outer=ignore_files, inner=ignore_files)
@example(outer="*\n!*/\n!*.c", inner="/a/**\n!a/b.c")
def test_ignore_files_are_read_as_git_reads_them(outer, inner):
    with tempfile.TemporaryDirectory() as scratch:
        files = dict.fromkeys(FILES, "") | {".gitignore": outer, "a/.gitignore": inner}
        root = write_files(Path(scratch), files)
        ours = set(filter(Ignores(root), (root / name for name in files)))
        git(root, "init", "--quiet", "--template=")
        command = ["git", "ls-files", "-zoi", "--exclude-per-directory=.gitignore"]
        names = subprocess.check_output(command, cwd=root).split(b"\0")
        assert ours == {root / os.fsdecode(name) for name in names if name}
