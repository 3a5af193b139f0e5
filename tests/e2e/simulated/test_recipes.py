"""Every built-in recipe takes its CUDA branch, wherever the machine meets its needs."""

import pytest

from recipes.suite import catalog
from tests.recipes.test_deepspeed import STAGES

pytestmark = pytest.mark.cuda

CAPABILITIES = {"H100": 9.0, "T4": 7.5}
INSTALLED = {"fairscale", "peft", "transformers"}
# Triton's kernels are no operators, so they have no twins. Streams here take turns.
BEYOND_THE_SIMULATOR = {"compile", "streams"}
EVERY = [recipe for recipe in catalog.discover() if recipe.name not in BEYOND_THE_SIMULATOR]
FOR_FOUR = [each for each in EVERY if each.needs.ranks > 2 or each.name == "nccl"]


def can_run(needs, gpus, model):
    return (
        max(needs.gpus, needs.ranks) <= gpus
        and needs.capability <= CAPABILITIES[model]
        and needs.nodes == 1
        and INSTALLED.issuperset(needs.libraries)
    )


def outcomes(done):
    return {
        name: (check["status"], check["backend"], check["ranks"])
        for name, check in done.checks.items()
    }


@pytest.mark.parametrize(
    ("gpus", "model", "recipes"),
    [
        pytest.param(1, "T4", EVERY, id="1-T4"),
        pytest.param(2, "H100", EVERY, id="2-H100"),
        pytest.param(4, "H100", FOR_FOUR, id="4-H100-few"),
        pytest.param(1, "H100", EVERY, id="1-H100", marks=pytest.mark.full),
        pytest.param(2, "T4", EVERY, id="2-T4", marks=pytest.mark.full),
        pytest.param(4, "H100", EVERY, id="4-H100", marks=pytest.mark.full),
    ],
)
def test_recipes_pass_or_say_what_they_lack(simulate, gpus, model, recipes):
    done = simulate(gpus, model).certify(*(each.name for each in recipes), device="cuda")

    passed, not_run = ("passed", "nccl", gpus), ("not-run", None, 0)
    expected = {one.name: passed if can_run(one.needs, gpus, model) else not_run for one in recipes}
    assert outcomes(done) == expected, done.stdout.partition("TORCHKILN-RESULTS")[0] + done.stderr
    assert all(one["message"] for one in done.checks.values() if one["status"] == "not-run")
    alone = "one rank proves only that the nccl communicator starts"
    assert done.checks["nccl"]["message"].startswith(alone) == (gpus == 1)
    if lm := done.checks.get("causal-lm"):
        assert lm["figures"]["precision"] == {"H100": "bf16", "T4": "fp16"}[model]
        assert lm["figures"]["peak_memory_mib"] > 0


@pytest.mark.full
@pytest.mark.parametrize(("gpus", "model"), [(1, "T4"), (2, "H100"), (4, "H100")])
def test_deepspeeds_stages_pass(simulate, with_deepspeed, gpus, model):
    done = simulate(gpus, model).certify(*STAGES, device="cuda", env=with_deepspeed)

    assert outcomes(done) == dict.fromkeys(STAGES, ("passed", "nccl", gpus)), done.stdout


def test_a_job_uses_no_gpu_but_its_own(simulate):
    env = {"PET_NPROC_PER_NODE": 2, "SIMULATED_TAKEN": "2,3"}

    done = simulate(4).certify("data-parallel", "peer-transfer", env=env)

    assert done.returncode == 0, done.stdout
    assert done.checks["data-parallel"]["message"].endswith("on 2 devices")
    assert done.checks["peer-transfer"]["status"] == "passed"


@pytest.mark.full
@pytest.mark.parametrize(
    ("ranks", "status", "words"), [(1, 2, "needs 2 ranks"), (2, 0, "on 2 devices")]
)
def test_data_parallel_keeps_to_the_ranks_asked_for(simulate, ranks, status, words):
    taken = ",".join(map(str, range(ranks, 4)))

    done = simulate(4)("run", "data-parallel", "--ranks", ranks, env={"SIMULATED_TAKEN": taken})

    assert done.returncode == status, done.stdout + done.stderr
    assert words in done.stdout


def test_gpus_that_do_not_start_fail_in_the_drivers_words(simulate):
    env = {"KILN_GPUS_PER_NODE": 2, "SIMULATED_START_ERROR": 803}

    done = simulate(2).certify("nccl", device="cuda", env=env)

    assert (done.returncode, done.checks["gpus-start"]["status"]) == (1, "failed")
    assert "unsupported display driver" in done.checks["gpus-start"]["message"]
