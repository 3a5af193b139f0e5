"""Every built-in recipe takes its CUDA branch, wherever the machine meets its needs."""

import pytest

from recipes.suite import catalog

pytestmark = pytest.mark.cuda

CAPABILITIES = {"H100": 9.0, "T4": 7.5}
INSTALLED = {"fairscale", "transformers"}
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

    outcomes = {
        name: (check["status"], check["backend"], check["ranks"])
        for name, check in done.checks.items()
    }
    passed, not_run = ("passed", "nccl", gpus), ("not-run", None, 0)
    expected = {one.name: passed if can_run(one.needs, gpus, model) else not_run for one in recipes}
    assert outcomes == expected, done.stdout.partition("TORCHKILN-RESULTS")[0] + done.stderr
    if lm := done.checks.get("causal-lm"):
        assert lm["figures"]["precision"] == {"H100": "bf16", "T4": "fp16"}[model]
        assert lm["figures"]["peak_memory_mib"] > 0
