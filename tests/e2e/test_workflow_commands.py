"""The workflows' own commands, each job in a folder of its own, on a real engine and registry."""

import json
import shutil

import pytest

from tests.support.workflows import WORKFLOWS, Runners, expand

pytestmark = pytest.mark.full


@pytest.fixture
def runners(kiln, tmp_path):
    kiln.spec("base: cpu\ncertify: cpu", "automated")
    return Runners(kiln.root, tmp_path)


def planned(kiln, runners):
    """Lock as bump.yml does, and return the context in which images.yml then calls variant.yml."""
    kiln("bump", "--all", "matrix", f"--output={(output := kiln.root / 'output')}")
    [builder] = json.loads(output.read_text().partition("builders=")[2])
    kiln("lock", *builder["selection"].split())
    shutil.rmtree(kiln.root / "build")
    plan = runners.play("images", "plan", {})
    assert plan.passed, plan.log
    (row,) = json.loads(plan.outputs["variants"])
    matrix = {f"matrix.{key}": value for key, value in row.items()}
    given = WORKFLOWS["images"]["jobs"]["variant"]["with"]
    return {f"inputs.{key}": expand(value, matrix) for key, value in given.items()} | {
        "vars.TORCHKILN_REGISTRY": kiln.env["TORCHKILN_REGISTRY"],
        "secrets.COSIGN_KEY": "",
        "secrets.COSIGN_PASSWORD": "",
    }


def test_a_variant_is_built_certified_and_published_by_separate_runners(kiln, runners):
    context = planned(kiln, runners)
    stage = runners.play("candidate", "stage", context)
    assert stage.passed, stage.log
    certify = runners.play("candidate", "certify", context, TORCHKILN_GPUS="none")
    assert certify.passed, certify.log
    assert "automated:default: Certified at cpu" in certify.summary
    kiln("verify", "automated:default", status=1)

    publish = runners.play("variant", "publish", context, DOCKER_HOST="unix:///nowhere")
    assert publish.passed, publish.log
    candidate = next(runners.scratch.glob("artifacts/*/candidate.txt")).read_text().strip()
    assert kiln("verify", "automated:default", "--json").json["reference"] == candidate


def test_a_failed_image_check_is_in_the_summary_and_yields_no_candidate(kiln, runners):
    kiln.write("images/automated/test_own.py", "def test_it():\n    assert False, 'It is broken'\n")
    stage = runners.play("candidate", "stage", planned(kiln, runners))
    assert not stage.passed
    assert "It is broken" in stage.summary, stage.log
    assert not (runners.scratch / "artifacts").exists()
