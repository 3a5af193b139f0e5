"""What the simulator wrote earns no level and no release, by any way in."""

import json

import pytest

from tests.support.results import results_on
from tests.support.tiny_images import tiny_image
from torchkiln.certify.results_files import read_results, store_in
from torchkiln.certify.verdict import judge
from torchkiln.formats.checks import REQUIRED_RECIPES
from torchkiln.formats.results import Results

pytestmark = pytest.mark.cuda

REFUSAL = "ran on a Simulated NVIDIA H100 80GB HBM3, and a simulation certifies nothing."


@pytest.fixture(scope="module")
def written(simulate):
    """The text of a run of the required recipes, on gloo and on two simulated GPUs."""
    return json.dumps(simulate(2).certify(*REQUIRED_RECIPES).results)


def as_full_results(text, **image):
    """With image checks, and bound to an image, as a runner that lacks the refusal stores them."""
    recipes = Results.parse(text, "the simulator's results")
    both = [results_on()[0], recipes]
    return [each.model_copy(update={"partial": False, **image}) for each in both]


def test_the_name_of_the_gpu_is_all_that_keeps_them_from_a_level(written):
    assert judge(as_full_results(written)).level is None
    assert judge(as_full_results(written.replace("Simulated ", ""))).level == "multi-gpu"


def test_they_add_nothing_to_a_real_run_on_cpu(written):
    assert judge([*results_on(), *as_full_results(written)]).level == "cpu"


def test_test_refuses_them_and_stores_nothing(nlp_cuda, simulate):
    machine = simulate(1)
    docker = {"env": machine.variables, "mounts": [machine.variables["LD_PRELOAD"]]}
    docker["mounts"].append(machine.variables["PYTHONPATH"])
    settings = nlp_cuda.write("torchkiln.yaml", json.dumps({"docker": docker}))
    variant = nlp_cuda.built.plan.variant
    before = read_results(variant)

    refused = nlp_cuda("test", "--image", "nlp:cuda", "--only", "host-transfer", status=1)

    settings.unlink()
    assert f"nlp:cuda {REFUSAL} [simulated-gpu]" in " ".join(refused.err.split())
    assert read_results(variant) == before


def test_push_refuses_them(nlp_cuda, written, repository_of):
    built = nlp_cuda.built
    results = as_full_results(written, content_id=built.config.content_id)
    store_in(built.plan.variant.output.results, "nlp:cuda", results)

    refused = nlp_cuda("push", "--image", "nlp:cuda", status=1)

    assert "[simulated-gpu]" in refused.err
    assert repository_of(nlp_cuda, "nlp").tags() == []


def test_push_results_refuses_them_even_beside_enough_real_ones(kiln, written, repository_of):
    repository = repository_of(kiln, "app")
    image = tiny_image(repository, env=["TORCHKILN_IMAGE=app:default"])
    content_id, candidates = image.config.content_id, repository.tags()
    bound = {"image": "app", "variant": "default", "content_id": content_id}
    bound["reference"] = str(repository.reference.with_digest(image.manifest.digest))
    store_in(kiln.root / "results/real", "app", results_on(content_id=content_id)[1:])
    store_in(kiln.root / "results/gpu", "app", as_full_results(written, **bound))

    assert "[simulated-gpu]" in kiln("push", "--results", "results", status=1).err
    assert repository.tags() == candidates

    (kiln.root / "results/gpu/recipes.json").unlink()
    assert "at `cpu`" in kiln("push", "--results", "results").text
