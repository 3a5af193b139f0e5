"""Which of a workspace's files count: those that Docker is sent, and those of a clean clone."""

import subprocess

import pytest

from tests.support.packages import commit, source_files, write_files
from torchkiln.build.base_pins import defined_pin
from torchkiln.errors import BadInput
from torchkiln.lock.lockfile import checksum
from torchkiln.spec.trees import Tree, project_tree
from torchkiln.spec.workspace import Workspace


def variant_of(root):
    return Workspace(root).select("app")[0]


@pytest.fixture
def counts(kiln):
    """Whether editing a file changes the base, given these files beside the Dockerfile."""
    kiln.spec("dockerfile: Dockerfile")
    kiln.write("images/app/Dockerfile", "FROM scratch")

    def counts(name, files):
        for each, content in files.items():
            kiln.write(f"images/app/{each}", content)
        digests = set()
        for content in (b"one", b"two"):
            kiln.write(f"images/app/{name}", content)
            digests.add(defined_pin(variant_of(kiln.root), "linux/amd64").digest)
        return len(digests) == 2

    return counts


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({".dockerignore": b"*.txt"}, False),
        ({".dockerignore": b"*.txt", "Dockerfile.dockerignore": b"*.md"}, True),
        ({".dockerignore": b"*.md", "Dockerfile.dockerignore": b"*.txt"}, False),
        ({".dockerignore": b"*\n!notes.txt"}, True),
        ({".dockerignore": b"NOTES.txt"}, True),
        ({".dockerignore": b"[^n]*.txt"}, True),
        ({".dockerignore": b"[^a]*.txt"}, False),
        ({".dockerignore": b"\xef\xbb\xbf*.txt \r\n# caf\xe9\r\n.\r\n"}, False),
    ],
)
def test_a_file_counts_if_docker_is_sent_it(counts, files, expected):
    assert counts("notes.txt", files) == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            {".dockerignore": b"*.md\n[z-a].txt"},
            r"\.dockerignore:2: '\[z-a\].txt' is not a pattern",
        ),
        ({".dockerignore": "*.txt".encode("utf-16")}, "Save it as UTF-8"),
        ({".dockerignore/inside": b""}, "not text that Docker reads"),
    ],
)
def test_an_odd_ignore_file_is_named(counts, files, words):
    with pytest.raises(BadInput) as error:
        counts("notes.txt", files)
    error.match(words)


def test_a_local_projects_lock_holds_in_a_clean_clone(kiln, tmp_path):
    kiln.spec("base: cpu\nsteps: [pip: ./ours]")
    project = write_files(kiln.root / "images/app/ours", source_files("ours", "1.0"))
    commit(kiln.root, {".gitignore": "*.egg-info/\nbuild/\n.mypy_cache\n_version.py\n"})
    subprocess.run(["git", "clone", "-q", kiln.root, clone := tmp_path / "clone"], check=True)
    leftovers = ["src/ours.egg-info/PKG-INFO", "build/lib/ours.py", ".mypy_cache/x"]
    write_files(project, dict.fromkeys(leftovers, "left"))

    def of(root):
        return checksum(variant_of(root), "linux/amd64", None, [])

    assert of(kiln.root) == of(clone)
    write_files(project, {"_version.py": "VERSION = 2"})
    assert of(kiln.root) != of(clone)


def test_a_projects_backend_is_not_given_an_ignored_login_file(kiln, tmp_path):
    names = ["ours/.env", "ours/kaggle.json", "ours/_version.py", "ours/defaults.env"]
    project = write_files(kiln.root / "images/app/ours", dict.fromkeys(names, ""))
    kiln.write(".gitignore", ".env\nkaggle.json\n_version.py\n")
    tree = project_tree(project, kiln.root)
    tree.copy_to(tmp_path / "copy")
    copied = {path.name for path in (tmp_path / "copy/ours").iterdir()}
    assert copied == {"_version.py", "defaults.env"}
    assert tree.digest(folders=False) == Tree(tmp_path / "copy", tmp_path).digest(folders=False)
