"""A refusal names all conflicts at once, in our own words, and its advice works."""

import re

import pytest

from tests.support.locking import TORCH, added, refusal
from torchkiln.formats.inventory import Distribution


@pytest.fixture(autouse=True)
def packages(index):
    for version in ("1.0", "2.0"):
        (
            index.wheel("core", version),
            index.wheel("urls", version),
            index.wheel("numpy", f"{version}.9"),
        )
    index.wheel("old", "1.0", ["core<2", "pywin; sys_platform == 'win32'"])
    index.wheel("new", "1.0", ["middle"]), index.wheel("middle", "1.0", ["core>=2"])
    index.wheel("client", "1.0", ["urls<2"])
    index.wheel("arrays", "1.0", ["numpy>=2"])
    index.wheel("broken", "1.0", ["nowhere"])
    index.wheel("future", "1.0", python=">=3.13")
    index.wheel("foreign", "1.0", tag="py3-none-win_amd64")


CONFLICTS = {
    "old new": r"(old needs core<2, but middle 1.0 needs core>=2|new needs core>=2, but old 1.0)",
    "client urls==2.0": r"client needs urls<2, but images/app/image.yaml:\d asks for urls==2.0\.",
    "core==1.0 core>=2": r"This step asks for core==1.0, but images/app/image.yaml:\d asks for core>=2",
    "arrays": r"arrays needs numpy>=2, but the base ships numpy 1.24.4\.",
    "numpy>=2": r"This step asks for numpy>=2, but the base ships numpy 1.24.4\.",
    "arrow>=20": r"arrow>=20 would change arrow to 20.0, but frames 24.2, which is installed",
    "broken": r"broken needs nowhere, which cannot be resolved. No index has a package named",
}


@pytest.mark.parametrize(("asked", "cause"), CONFLICTS.items())
def test_each_cure_that_a_refusal_gives_works(lock, asked, cause):
    message = refusal(lock, [f"pip: {asked}"])

    assert re.search(cause, message), message
    assert not re.search("Because|we can conclude|win32", message)
    cures = re.findall(r"`((?:overrides|replace): .*?)`", message)
    assert cures
    for cure in cures:
        is_of_step = cure.startswith("overrides")
        lock([f"pip: {asked}\n    {cure * is_of_step}"], top="" if is_of_step else cure)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("core==3", "No index has such a version of core; the newest is 2.0."),
        ("future", "It is for Python >=3.13, and the base has 3.10.12."),
        ("foreign", "It has no wheel for Python 3.10.12 on linux/amd64, and no source."),
    ],
)
def test_a_missing_release_is_explained(lock, asked, cause):
    assert f"{asked} cannot be resolved. {cause}" in refusal(lock, [f"pip: {asked}"])


@pytest.mark.parametrize("steps", [1, 3])
def test_all_conflicts_come_in_one_run(lock, steps):
    groups = ["old new absent", "client urls==2.0", "arrays arrow>=20 broken"]
    message = refusal(
        lock, [f"pip: {each}" for each in (groups if steps > 1 else [" ".join(groups)])]
    )

    assert len(message.split("\n\n")) == 6
    for asked in ("old new", "client urls==2.0", "arrays", "arrow>=20", "broken"):
        assert re.search(CONFLICTS[asked], message), message


def test_replace_is_advised_with_all_that_the_other_torch_brings(lock, index):
    brings = ["triton", "nvidia-nccl", "nvidia-cublas"]
    installed = {name: Distribution(version="1") for name in brings}
    installed["torch"] = Distribution(version=TORCH, requires=[f"{name}==1" for name in brings])
    for name in brings:
        index.wheel(name, "2")
    index.wheel("torch", "2.9", [f"{name}==2" for name in brings])
    index.wheel("server", "1.0", ["torch==2.9"])

    message = refusal(lock, ["pip: server"], installed=installed)

    assert "\n\n" not in message
    cure = 'replace: [torch, triton, "nvidia-*"]'
    assert cure in message
    assert added(lock(["pip: server"], installed=installed, top=cure))["torch"] == "2.9"


def test_each_protected_package_that_is_in_the_way_is_named(lock, index):
    index.wheel("trainer", "1.0", ["torch==2.3.1", "arrays"])

    message = refusal(lock, ["pip: trainer"])

    assert re.findall(r"but the base ships (\w+)", message) in (
        ["numpy", "torch"],
        ["torch", "numpy"],
    )
    assert message.count("`replace: [numpy, torch]`") == 2


def test_a_torch_for_another_cuda_comes_with_the_advice_to_remove_the_bases(lock, index, capsys):
    installed = {
        "torch": Distribution(version=TORCH, requires=["nvidia-nccl-cu13"]),
        "nvidia-nccl-cu13": Distribution(version="1"),
    }
    index.wheel("torch", "2.9", ["nvidia-nccl-cu12"]), index.wheel("nvidia-nccl-cu12", "1")

    message = refusal(lock, ["pip: torch==2.9"], installed=installed)

    allow, remove = re.findall(r"`((?:replace|uninstall): .*?)`", message)
    lock([remove, "pip: torch==2.9"], installed=installed, top=allow)
    assert capsys.readouterr().err == ""
