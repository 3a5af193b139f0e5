"""`test --ref` on images that torchkiln did not build."""

import secrets
from types import SimpleNamespace

import pytest

from tests.support.certifying import SITE, checks_of, only
from torchkiln.engine.layers import layers, saved_layers

KEY = secrets.token_hex(20)


@pytest.fixture(scope="module")
def images(cpu_base, docker, engine):
    name = f"by-hand-{secrets.token_hex(4)}"
    script = f"echo 'raise OSError(1)' > {SITE}/broken.py; echo WANDB_API_KEY={KEY} > /root/.env"
    docker("run", f"--name={name}", "--network=none", cpu_base, "timeout", "60", "sh", "-c", script)
    docker("commit", name, name)
    docker("rm", name)
    yield SimpleNamespace(base=cpu_base, broken=name)
    engine.untag(name)


@pytest.mark.full
def test_a_sound_image_earns_a_level_and_cannot_be_pushed(kiln, images):
    finished = kiln("test", "--ref", images.base, "--json")
    assert finished.json[0]["level"] == "cpu"
    assert checks_of(finished)["any-user-can-work"]["status"] == "inherited"
    assert "did not stage" in kiln("push", "--results=build", status=1).err


def test_the_recipes_are_mounted_and_a_part_earns_no_level(kiln, images):
    finished = kiln("test", "--ref", images.base, "--only=nccl", "--json")
    assert checks_of(finished)["nccl"]["status"] == "passed"
    assert finished.json[0]["level"] is None


def test_it_is_judged_against_the_base_that_is_named(kiln, images):
    wanted = only(["packages-import", "no-secrets", "base-is-untouched"])
    finished = kiln(
        "test", "--ref", images.broken, "--base", images.base, "--json", *wanted, status=1
    )
    checks = checks_of(finished)
    assert checks["base-is-untouched"]["status"] == "passed"
    assert "`import broken` fails" in checks["packages-import"]["message"]
    assert "/root/.env holds a secret in WANDB_API_KEY" in checks["no-secrets"]["message"]
    assert KEY not in finished.text


@pytest.mark.full
def test_a_saved_image_has_the_same_layers_as_the_engines_folders(engine, images):
    """`docker save` is the way where the engine has no such folders, as with containerd's store."""
    last = len(engine.config(images.broken).layers) - 1

    def files(read):
        return {
            (number, member.name.removeprefix("./"), archive.extractfile(member).read())
            for number, archive in read(engine, images.broken, [last])
            for member in archive
            if member.isreg()
        }

    assert (last, "root/.env", f"WANDB_API_KEY={KEY}\n".encode()) in files(layers)
    assert files(saved_layers) == files(layers)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ref", "absent:1"], "There is no image"),
        (["--ref", "a b"], "is not an image"),
        (["--ref", "absent:1", "--on", "slrum"], "Did you mean `slurm`?"),
        (["--nodes", "two"], "--nodes cannot be 'two'"),
        (["--fabric", "infiniban"], "Did you mean `infiniband`?"),
        (["--base", "cpu"], "--base is for an image that --ref names"),
    ],
)
def test_a_wrong_flag_is_named(kiln, flags, words):
    assert words in kiln("test", *flags, status=2).err
