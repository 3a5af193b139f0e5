"""Every stage on the real CUDA stack, on a machine without a GPU."""

import json
import re
import shutil

import pytest

from tests.support.certifying import checks_of, only
from tests.support.workspace import REPOSITORY

pytestmark = pytest.mark.cuda

FACTS = {
    "cuda": "13.0",
    "cudnn": "9.24.0",
    "nccl": "2.30.7",
    "architectures": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    "least_driver": "580",
}
LLM_TEAMS = """
    transformers trl peft accelerate datasets bitsandbytes liger-kernel lightning sentencepiece
    einops torchao torchdata timm wandb tensorboard jupyterlab nvidia-ml-py s3fs boto3
    opencv-python-headless scikit-learn ray[default] mpi4py numba hydra-core soundfile
"""
DATA_AND_SERVING = """
    polars duckdb dask matplotlib h5py xgboost-cpu lightgbm faiss-cpu librosa av spacy mlflow
    fastapi uvicorn[standard] grpcio onnxruntime streamlit tritonclient[all] cupy-cuda13x
    google-cloud-storage nvidia-cutlass-dsl[cu13] oci
"""


@pytest.fixture(scope="module")
def cuda(new_kiln, docker):
    """This repository's images, with nothing changed but the level that they need."""
    kiln = new_kiln()
    shutil.copytree(REPOSITORY / "images", kiln.root / "images")
    spec = kiln.root / "images/pytorch/image.yaml"
    spec.write_text(spec.read_text().replace("certify: gpu", "certify: cpu"))
    kiln.write(
        "torchkiln.yaml", 'fleet:\n  train: {gpu: H100, driver: "580.95", fabric: infiniband}'
    )
    yield kiln
    # The base stays for the next run. What is built on it is quick to make again.
    names = docker("images", "--format={{.Repository}}:{{.Tag}}", "torchkiln/*:cuda*").split()
    docker("rmi", *(name for name in names if "/base" not in name), check=False)


@pytest.fixture(scope="module")
def published(cuda):
    """The locks are made again, from the versions that the shipped ones pin."""
    for file in cuda.root.glob("images/*/cuda.lock.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"checksum": "0" * 64}))
    cuda("lock", "--image", "llm:cuda")
    cuda.first_run = cuda("build", "test", "push", "--image", "llm:cuda")
    return cuda


def checks_in(certificate):
    return [check for results in certificate["results"] for check in results["checks"]]


def child(kiln, name, spec):
    kiln.spec(json.dumps({"parent": "pytorch", "variants": {"cuda": {}}} | spec), name)
    return "--image", name


def test_llm_is_certified_with_nothing_waived_or_inherited(published):
    certificate = published("verify", "llm:cuda", "--json").json
    assert (certificate["level"], certificate["waivers"]) == ("cpu", [])
    assert certificate["versions"].items() >= (FACTS | {"torch": "2.14.1+cu130"}).items()
    statuses = {check["name"]: check["status"] for check in checks_in(certificate)}
    assert set(statuses.values()) == {"passed", "not-run"}
    of_the_fleet = [status for name, status in statuses.items() if name.startswith("fleet-")]
    assert of_the_fleet == ["passed"] * 3
    packages = certificate["results"][0]["packages"]["python"]
    assert {"trl", "peft", "bitsandbytes", "liger-kernel", "tiktoken", "wandb"} <= set(packages)
    assert [name for name, version in packages.items() if "+cpu" in version] == []


def test_the_run_fits_one_screen(published):
    assert len(published.first_run.text.splitlines()) <= 45


def test_the_shipped_lock_is_what_lock_gives(published):
    shipped = json.loads((REPOSITORY / "images/llm/cuda.lock.json").read_text())
    lock = published.lock("llm", "cuda")
    assert (lock.checksum, lock.entries) == (shipped["checksum"], shipped["entries"])
    assert lock.base.gpu_stack == FACTS


def test_it_has_what_gpu_runtimes_read(published, engine):
    env = engine.config("torchkiln/llm:cuda").env
    assert env["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert env["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility"
    assert "/usr/local/nvidia/lib64" in env["LD_LIBRARY_PATH"].split(":")


def test_pick_offers_it_for_an_h100_and_not_for_a_v100_or_an_old_driver(published):
    def pick(gpu, driver, status):
        return published("pick", "--image", "llm", "--gpu", gpu, "--driver", driver, status=status)

    assert "/llm@sha256:" in pick("H100", "580", 0).out
    assert "CUDA 13 supports nothing below 7.5" in pick("V100", "580", 1).err
    assert "needs driver 580" in pick("H100", "570", 1).err


def test_catalog_and_diff_show_the_stack(published):
    [entry] = published("catalog", "--image", "llm", "--json").json
    assert entry["versions"].items() >= FACTS.items()
    assert "9.24.0" in published("catalog", "--image", "llm").out
    for other_side in (entry["reference"], "llm:cuda", "images/llm/cuda.lock.json"):
        facts = published("diff", "images/llm/cpu.lock.json", other_side, "--json").json["facts"]
        rows = [facts[name] for name in ("CUDA", "cuDNN", "NCCL", "architectures", "least driver")]
        assert rows == [[None, value] for value in FACTS.values()]


def test_a_fleet_that_cannot_run_it_fails_its_checks(published):
    fleet = published.root / "torchkiln.yaml"
    before = fleet.read_text()
    fleet.write_text(f'{before}\n  old: {{gpu: V100, driver: "535.104"}}')
    names = ["fleet-driver-fits", "fleet-has-kernels"]
    try:
        finished = published(
            "build", "test", "--image", "pytorch:cuda", "--json", *only(names), status=1
        )
    finally:
        fleet.write_text(before)
    assert [checks_of(finished)[name]["status"] for name in names] == ["failed"] * 2


@pytest.mark.full
@pytest.mark.parametrize("packages", [LLM_TEAMS, DATA_AND_SERVING], ids=["llm-teams", "data"])
def test_a_large_healthy_stack_raises_no_alarm(cuda, packages):
    steps = [{"apt": "openmpi-bin"}, {"pip": packages.split()}]
    cuda("lock", "build", "test", "push", *child(cuda, "stack", {"steps": steps}))
    checks = checks_in(cuda("verify", "stack:cuda", "--json").json)
    # NVSHMEM's plug-in for PMIx does not load in the base, nor with Debian's Open MPI.
    [finding] = (check for check in checks if check["status"] not in ("passed", "not-run"))
    assert (finding["name"], finding["status"]) == ("compiled-code-loads", "inherited")
    assert re.findall(r"[\w.]+(?= does not load)", finding["message"]) == [
        "nvshmem_bootstrap_pmix.so.3"
    ]
