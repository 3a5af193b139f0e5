"""The simulator finds bugs that gloo hides, and GPU recipes fail when their subject is broken."""

from pathlib import Path

import pytest

from tests.support.workspace import REPOSITORY

pytestmark = pytest.mark.cuda

FOLDERS = f"{Path(__file__).parent}/workspace:{REPOSITORY}/tests/recipes/workspaces/faults"
# Each with words that its failure must have.
DEVICE_BUGS = {
    "mask-on-the-cpu": "Expected all tensors to be on the same device",
    "nccl-buffer-on-the-cpu": "No backend type associated with device type cpu",
    "optimizer-counter-on-the-cpu": "Expected all tensors to be on the same device",
    "autocast-for-the-cpu": "under bf16 autocast, matrix products ran in torch.float32",
    "numpy-without-a-copy": "can't convert cuda:0 device type tensor to numpy",
    "every-rank-on-the-first-gpu": "Duplicate GPU detected",
}
# By built-in recipe, as in tests/recipes/test_faults.py.
CAUSES = {
    "attention-cudnn": {"falling-back": "cudnn attention was asked for, and flash ran"},
    "attention-efficient": {"wrong": "attention output is off by"},
    "cudnn": {"unused": "does not use cuDNN", "mistuned": "autotuned convolution output is off"},
    "data-parallel": {"on-one-device": "replicas ran on ['cuda:0'], and the job has 2 GPUs"},
    "host-transfer": {"torn": "a host to device copy changed 1 of"},
    "peer-transfer": {"torn": "a peer copy changed 1 of"},
    "sparsity": {"misplacing": "sparse product is off by"},
    "streams": {"taking-turns": "overlapped for 0%"},
    "tf32": {"unused": "TF32 is not in use"},
}
CASES = {f"{name}-{fault}": cause for name in CAUSES for fault, cause in CAUSES[name].items()}
GUARDS = {
    "kernel-without-a-twin": "operation not supported",
    "ranks-disagreeing": "this rank calls all_reduce of 4 bytes, and another all_reduce of 8 bytes",
}
WITH_STAND_INS = ["apex-stand-in", "compile-stand-in", "fp8-stand-in"]


@pytest.fixture(scope="module")
def checks(simulate):
    names = [*WITH_STAND_INS, *CASES, *DEVICE_BUGS, *GUARDS, "mask-on-the-first-gpu"]
    done = simulate(2).certify(*names, env={"KILN_RECIPES_PATH": FOLDERS})
    return {(check["name"], check["device"]): check for check in done.results["checks"]}


def failure_of(check):
    assert check["status"] == "passed", check["message"]
    return check["figures"].get("failure", "")


@pytest.mark.parametrize(("name", "cause"), DEVICE_BUGS.items())
def test_a_device_bug_passes_on_gloo_and_is_caught_here(checks, name, cause):
    assert failure_of(checks[name, "cpu"]) == ""
    assert cause in failure_of(checks[name, "cuda"])


def test_a_bug_that_only_the_second_gpu_shows_fails_the_check(checks):
    on_cpu, on_gpus = (checks["mask-on-the-first-gpu", device] for device in ("cpu", "cuda"))

    assert (on_cpu["status"], on_gpus["status"]) == ("passed", "failed")
    assert on_gpus["message"].startswith("rank 1 raised")
    assert "cuda:0 and cuda:1" in on_gpus["message"]


@pytest.mark.parametrize(("name", "cause"), (CASES | GUARDS).items())
def test_fault_is_caught(checks, name, cause):
    assert cause in failure_of(checks[name, "cuda"])


@pytest.mark.parametrize("name", WITH_STAND_INS)
def test_a_recipe_passes_with_a_stand_in_for_the_library_that_is_not_simulated(checks, name):
    assert checks[name, "cuda"]["status"] == "passed", checks[name, "cuda"]["message"]
