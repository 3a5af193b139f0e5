"""The gallery's faults that need CUDA's compilers, on the real CUDA stack and with no GPU."""

import json

import pytest

from tests.support.certifying import checks_of, only
from tests.support.small_base import remove_images
from tests.support.workspace import REPOSITORY

pytestmark = pytest.mark.cuda

FITS, COMPILES = "extensions-fit-the-gpus", "kernels-compile"
H100 = {"fleet": {"train": {"gpu": "H100", "driver": "580.95"}}}
KERNELS = """. /opt/plant.sh
    echo '__global__ void twice(float *x) { x[threadIdx.x] *= 2; }' > /tmp/kernel.cu
    kernels() {
        mkdir -p "$(dirname "$SITE/$1")"
        $CUDA_HOME/bin/nvcc -shared -Xcompiler -fPIC -cudart none /tmp/kernel.cu -o "$SITE/$1" "${@:2}"
    }
    kernels turing/libops.so -gencode arch=compute_75,code=sm_75
    kernels portable/libops.so -gencode arch=compute_80,code=[sm_80,compute_80]
    kernels split/libops_sm80.so -gencode arch=compute_80,code=sm_80
    kernels split/libops_sm90.so -gencode arch=compute_90,code=sm_90
"""
TOOLKIT = {
    "base": "cuda",
    "certify": "cpu",
    "steps": [
        {"pip": "cuda-toolkit[nvcc,crt,nvvm,cccl]"},
        {"env": {"CUDA_HOME": "/usr/local/lib/python3.11/dist-packages/nvidia/cu13"}},
        {"copy": {"from": "plant.sh", "to": "/opt/"}},
        {"run": KERNELS},
    ],
}


@pytest.fixture(scope="module")
def gallery(new_kiln, engine):
    kiln = new_kiln()
    kiln.write("images/kernels/plant.sh", (REPOSITORY / "tests/e2e/gallery/plant.sh").read_bytes())
    kiln.spec(json.dumps(TOOLKIT), "kernels")
    yield kiln
    remove_images(engine, "kernels")


def examine(kiln, image, settings, *names, status):
    kiln.write("torchkiln.yaml", json.dumps(settings))
    return checks_of(kiln("build", "test", "--image", image, "--json", *only(names), status=status))


def child(kiln, name, *steps, **spec):
    kiln.spec(json.dumps({"parent": "kernels", "steps": steps} | spec), f"kernels-{name}")
    return f"kernels-{name}"


def test_32_an_extension_has_no_code_for_the_fleet(gallery):
    checks = examine(gallery, "kernels", H100, FITS, COMPILES, status=1)

    failure, warning = checks[FITS]["message"].split("Warning: ")
    assert "turing/libops.so has code for sm_75, and none that runs on train (H100" in failure
    assert "portable/libops.so has code for sm_80 compute_80, so train" in warning
    assert checks[FITS]["culprits"] == ["turing/libops.so"]
    assert checks[FITS]["figures"] == {
        "turing/libops.so": "sm_75",
        "portable/libops.so": "sm_80 compute_80",
        "split/libops_sm*.so": "sm_80 sm_90",
    }
    assert checks[COMPILES]["status"] == "passed"


def test_without_a_fleet_it_is_held_against_torchs_list(gallery):
    check = examine(gallery, "kernels", {}, FITS, status=1)[FITS]

    assert check["culprits"] == ["turing/libops.so"]
    assert "sm_75, and none for capability 8.0, 8.6, 9.0, 10.0, 12.0" in check["message"]


def test_compilers_that_have_lost_a_part_are_named(gallery):
    lose = ". /opt/plant.sh; rm $SITE/triton/backends/nvidia/bin/ptxas* $CUDA_HOME/nvvm/bin/cicc"

    checks = examine(gallery, child(gallery, "maimed", {"run": lose}), H100, COMPILES, status=1)

    assert "Triton cannot compile for sm_90" in checks[COMPILES]["message"]
    assert "nvcc cannot compile" in checks[COMPILES]["message"]


@pytest.mark.full
def test_pick_refuses_a_gpu_that_an_extension_has_no_code_for(gallery):
    image = child(gallery, "ampere", {"run": ". /opt/plant.sh; rm -r $SITE/turing"})
    gallery.write("torchkiln.yaml", json.dumps(H100))
    gallery("build", "test", "push", "--image", image)

    def pick(gpu, status):
        return gallery("pick", "--image", image, "--gpu", gpu, "--driver", "580", status=status)

    assert f"/{image}@sha256:" in pick("H100", 0).out
    assert "split/libops_sm*.so has code for sm_80 sm_90" in " ".join(pick("B200", 1).err.split())
