"""Every check fails when what it tests is broken, and no container outlives its run."""

import json
import signal
import time

import pytest

from tests.support.certifying import SITE, checks_of, only, with_startup_code
from tests.support.packages import write_wheel
from tests.support.workspace import REPOSITORY
from torchkiln.formats.checks import AGAINST_THE_SPEC

HANGS = "import sys, time\nif 'certify' in sys.orig_argv:\n    time.sleep(600)\n"


@pytest.fixture
def containers(docker):
    """Those of the image under test."""
    return lambda: docker(
        "ps", "--all", "--quiet", "--filter=label=org.opencontainers.image.title=app"
    ).split()


@pytest.mark.parametrize("recipe", ["fsdp", "amp"])
def test_a_recipe_fails_when_what_it_tests_is_sabotaged(kiln, repository_of, recipe):
    with_startup_code(kiln, (REPOSITORY / f"tests/recipes/sabotage/{recipe}.py").read_text())
    finished = kiln("build", "test", "--only", recipe, "--json", "push", status=1)
    assert {name: check["status"] for name, check in checks_of(finished).items()} == {
        recipe: "failed"
    }
    assert f"failed its test: {recipe} on cpu" in kiln("push", status=1).err
    assert repository_of(kiln, "app").tags() == []


def test_an_image_that_differs_from_its_spec_fails(kiln):
    write_wheel(kiln.root / "images/app", "tiny", "1.0")
    kiln.spec(f"""
        base: cpu
        steps:
          - pip: tiny-1.0-py3-none-any.whl
          - run: pip uninstall --yes tiny && echo >> {SITE}/torch/version.py
          - env: {{HOME: /root, PWD: /nowhere}}
        user: trainer
        entrypoint: /absent
    """)
    checks = checks_of(
        kiln("build", "test", "--json", *only([*AGAINST_THE_SPEC, "any-user-can-work"]), status=1)
    )
    assert {check["status"] for check in checks.values()} == {"failed"}
    assert "tiny is missing, and the lock has 1.0" in checks["packages-match-lock"]["message"]
    assert "files of torch have been changed" in checks["base-is-untouched"]["message"]
    assert "$PWD is '/workspace', not '/nowhere'" in checks["environment-is-as-declared"]["message"]
    assert "runs as trainer, which no step" in checks["environment-is-as-declared"]["message"]
    assert "entrypoint /absent is not there" in checks["environment-is-as-declared"]["message"]
    assert "Keep HOME under /tmp" in checks["any-user-can-work"]["message"]


def test_own_and_inherited_checks_run_and_a_skip_or_a_broken_file_is_no_pass(kiln):
    kiln.spec("base: cpu", "top")
    kiln.spec("parent: top")
    kiln.write(
        "images/top/test_it.py", "def test_name(expected):\n    assert expected.image == 'app'\n"
    )
    kiln.write(
        "images/app/test_it.py", "import pytest\ndef test_later():\n    pytest.skip('no fabric')\n"
    )
    kiln.write("images/app/test_broken.py", "import nothing_of_that_name\n")
    checks = checks_of(kiln("build", "test", "--image", "app", "--json", status=1))
    assert {name: check["status"] for name, check in checks.items() if "/" in name} == {
        "top/test_it.py::test_name": "passed",
        "app/test_it.py::test_later": "not-run",
        "app/test_broken.py": "failed",
    }


def test_a_workspaces_recipe_runs_in_the_image_and_is_never_excused(kiln):
    kiln.spec("base: cpu")
    kiln.write(
        "recipes/our_check.py",
        """
        from kiln_recipes import recipe

        @recipe()
        def our_check(trial):
            "Fails on any image."
            trial.require(trial.world.size > 2, "as planned")
        """,
    )
    check = checks_of(kiln("build", "test", "--only", "our-check", "--json", status=1))["our-check"]
    assert check["status"] == "failed"
    assert "as planned" in check["message"]


@pytest.mark.slow
def test_an_optional_recipe_is_excused_only_if_the_base_fails_it_too(kiln):
    with_startup_code(kiln, (REPOSITORY / "tests/recipes/sabotage/fsdp.py").read_text())
    assert (
        checks_of(kiln("build", "test", "--only", "fsdp1", "--json", status=1))["fsdp1"]["status"]
        == "failed"
    )
    kiln.spec("base: torchkiln/app:default", "on-broken-base")
    finished = kiln("build", "test", "--image", "on-broken-base", "--only", "fsdp1", "--json")
    assert checks_of(finished)["fsdp1"]["status"] == "inherited"


def test_an_exit_without_results_is_no_pass(kiln):
    with_startup_code(kiln, "import os, sys\nif 'certify' in sys.orig_argv:\n    os._exit(0)\n")
    assert (
        "status 0 and no complete results" in kiln("build", "test", "--only", "nccl", status=1).err
    )


def test_a_hang_ends_at_the_time_limit(kiln, containers):
    with_startup_code(kiln, HANGS)
    finished = kiln("build", "test", "--only", "nccl", status=1, TORCHKILN_TEST_SECONDS="2")
    assert "ran past the limit of 2 s" in finished.err
    assert containers() == []
    results = json.loads((kiln.root / "build/app/default/results/recipes.json").read_text())
    assert [check["status"] for check in results["checks"]] == ["failed"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_container(kiln, containers, number):
    with_startup_code(kiln, HANGS)
    kiln("build")
    with kiln.start("test", "--only", "nccl", TORCHKILN_TEST_SECONDS="120") as process:
        while not containers():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.1)
        process.send_signal(number)
        assert process.wait(60) == 130
    assert containers() == []
