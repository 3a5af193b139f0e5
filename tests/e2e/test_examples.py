"""The workspace in examples/ builds from its locks."""

import re
import shutil

import pytest

from tests.support.workspace import REPOSITORY


@pytest.fixture
def examples(kiln, nlp_image):
    shutil.copytree(REPOSITORY / "examples/images", kiln.root / "images")
    return kiln


def statuses(finished):
    return [check["status"] for suite in finished.json[0]["results"] for check in suite["checks"]]


@pytest.mark.full
def test_a_cpp_extension_is_compiled_against_the_bases_torch(examples):
    check = "extension/test_extension.py::test_the_operator_computes"
    finished = examples(
        "build", "--locked", "--image", "extension:cpu", "test", "--only", check, "--json"
    )
    assert statuses(finished) == ["passed"]


@pytest.mark.cuda
def test_its_kernel_is_compiled_for_the_fleet(kiln, run_in):
    shutil.copytree(REPOSITORY / "examples/images", kiln.root / "images")
    kiln.write("torchkiln.yaml", "fleet: [{gpu: A100, driver: 580}, {gpu: H100, driver: 580}]")
    reader = "parent: extension\nvariants: {cuda: {}}\nsteps: [pip: nvidia-cuda-cuobjdump]"
    kiln.spec(reader, "reader")

    check = "extension/test_extension.py::test_the_operator_computes"
    finished = kiln(
        "build", "--locked", "--image", "extension:cuda", "test", "--only", check, "--json"
    )
    kiln("build", "--image", "reader")

    assert statuses(finished) == ["passed"]
    script = "cd /usr/local/lib/python3.11/dist-packages; nvidia/*/bin/cuobjdump -lelf kiln_ops*.so"
    listing = run_in("torchkiln/reader:cuda", "sh", "-c", script)
    assert set(re.findall(r"sm_\d+", listing)) == {"sm_80", "sm_90"}


@pytest.mark.full
def test_deepspeed_is_built_on_nlp_and_trains(examples):
    only = [f"--only=deepspeed{stage}" for stage in (1, 2, 3)]
    finished = examples("build", "--locked", "--image", "deepspeed:cpu", "test", *only, "--json")
    assert statuses(finished) == ["passed"] * 3
