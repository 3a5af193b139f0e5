"""`init`. That its workspace really publishes is shown in tests/e2e/workspace."""

import json
import os
import re
import subprocess

import pytest

from tests.support.packages import commit, git
from tests.support.programs import conda
from tests.support.workspace import Kiln
from torchkiln.spec.settings import load_settings
from torchkiln.spec.workspace import Workspace


@pytest.fixture
def empty(kiln):
    (kiln.root / "images").rmdir()
    return kiln


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_the_comments_suggest_is_valid(empty):
    empty("init", "--name", "ours")
    for file in (empty.root / "images/ours/image.yaml", empty.root / "torchkiln.yaml"):
        file.write_text(re.sub(r'(?m)# (?=\w+:( |$)|"25|  )', "", file.read_text()))
    empty.write("images/ours/configs/a.yaml", "")
    variants = Workspace(empty.root).variants("ours")
    assert [(v.certify, len(v.steps)) for v in variants.values()] == [("cpu", 4), ("gpu", 5)]
    assert load_settings(empty.root).build_cache == "registry.example.com/team"


def test_it_overwrites_nothing_and_adds_no_second_spec_or_settings_file(empty):
    for name in ("tasks.py", "torchkiln.yml", ".gitignore", "images/mine/image.yml"):
        empty.write(name, "# mine")
    before = contents(empty.root)
    finished = empty("init")
    after = contents(empty.root)
    before[empty.root / ".gitignore"] += b"\ncosign.key\n"
    assert before.items() < after.items()
    assert {path.name for path in after.keys() - before.keys()} == {"invoke.yaml", "images.yml"}
    assert "Add /build/ to .gitignore" in finished.err
    assert "Wrote" not in empty("init").out
    assert contents(empty.root) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, None),
        (b"", b"cosign.key\n"),
        (b"*.log\r\n# cosign.key", b"*.log\r\n# cosign.key\r\ncosign.key\r\n"),
        (b"*.key\n!cosign.*\n", b"*.key\n!cosign.*\ncosign.key\n"),
        (b"*.key\n", b"*.key\n"),
    ],
)
def test_git_ignores_the_signing_key_and_not_the_public_one(empty, before, after):
    if before is not None:
        empty.write(".gitignore", before)
    said = empty("init").out
    commit(empty.root, {"cosign.key": "private", "cosign.pub": "public"})
    assert git(empty.root, "ls-files", "cosign.*") == "cosign.pub"
    assert after in (None, (empty.root / ".gitignore").read_bytes())
    assert ("Added cosign.key to .gitignore" in said) == (before != after)


def test_a_bad_name_writes_nothing(empty):
    assert "No registry accepts '../Up'" in empty("init", "--name", "../Up", status=2).err
    assert not contents(empty.root)


@pytest.mark.parametrize("from_git", [False, True])
def test_the_workflow_passes_actionlint_and_installs_this_torchkiln(empty, tmp_path, from_git):
    origin = {
        "url": "https://me:secret@git.test/kiln",
        "vcs_info": {"vcs": "git", "commit_id": "abc"},
    }
    installed = Kiln(tmp_path / "site/torchkiln-1.dist-info")
    installed.write("METADATA", "Name: torchkiln\nVersion: 1\n")
    installed.write("direct_url.json", json.dumps(origin if from_git else {}))
    paths = [str(installed.root.parent), *filter(None, [os.getenv("PYTHONPATH")])]
    empty("init", PYTHONPATH=os.pathsep.join(paths))
    workflow = empty.root / ".github/workflows/images.yml"
    source = '"git+https://git.test/kiln@abc"' if from_git else "${{ vars.TORCHKILN_SOURCE }}"
    assert f"SOURCE: {source}\n" in workflow.read_text()
    programs = conda("actionlint", ["actionlint", "shellcheck"])
    command = [programs / "actionlint", "-shellcheck", programs / "shellcheck", workflow]
    subprocess.run(command, check=True, timeout=120)
