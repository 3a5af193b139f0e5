"""The recipes on the versions of Python, torch and transformers that older NGC bases have."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import conda

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
TOO_NEW = {"fsdp2", "fsdp-tensor-parallel", "pipeline-parallel"}


def environment(name, packages, pypi=()):
    return conda(name, packages, pypi) / "python"


@pytest.fixture(scope="module")
def python():
    """NGC 24.02's generation."""
    return environment(
        "torch-2.3-peft",
        ["python=3.10", "pytorch=2.3.1=cpu*", "numpy=1.26", "pip"],
        [
            "transformers==4.57.6",
            "fairscale==0.4.13",
            "peft==0.17.1",
            "numpy<2",
            "pytest",
            "pytest-timeout",
        ],
    )


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def test_suite_passes_and_lists_what_this_torch_lacks(python, tmp_path):
    run(python, "-m", "recipes", "certify", "--out", tmp_path)

    results = json.loads((tmp_path / "recipes.json").read_text())
    versions, checks = results["versions"], results["checks"]
    assert versions["python"].startswith("3.10.")
    assert versions["torch"].startswith("2.3.")
    assert versions["transformers"].startswith("4.")
    left_out = {
        one["name"] for one in checks if (one["device"], one["status"]) == ("cpu", "not-run")
    }
    assert left_out == TOO_NEW | {"deepspeed1", "deepspeed2", "deepspeed3"}


def test_training_resumes_and_exports(python):
    run(python, "-m", "pytest", "-m", "not full", "tests/recipes/test_train_jobs.py")


def test_fsdp2_is_avoided_where_gloo_cannot_average(tmp_path):
    python = environment("torch-2.8", ["python=3.12", "pytorch=2.8.0=cpu*", "numpy"])  # As 25.06.
    only = [f"--only={name}" for name in ("fsdp", "fsdp2", "amp", "nccl", "pipeline-parallel")]

    run(python, "-m", "recipes", "certify", "--out", tmp_path, "--device=cpu", *only)

    checks = json.loads((tmp_path / "recipes.json").read_text())["checks"]
    assert checks[0]["figures"]["implementation"] == "FSDP1"
    assert [one["name"] for one in checks if one["status"] != "passed"] == ["fsdp2"]
