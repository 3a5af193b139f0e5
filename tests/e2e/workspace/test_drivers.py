"""What a machine with an old driver builds and tests. Its nvidia-smi is a fake."""

import pytest

from tests.e2e.workspace.test_adopted import package
from tests.support.nvidia_smi import H100, RTX_4090, fake_gpus

TOO_OLD = "driver 570.86.15; CUDA 13.0 needs driver 580 at least"


def words(finished):
    return " ".join(finished.err.split())


def test_the_cuda_base_is_left_out_before_it_is_locked(kiln, tmp_path):
    kiln.spec("base: cuda")
    said = words(kiln("build", status=2, **fake_gpus(tmp_path, "570.86.15", H100)))
    assert "Leaving out app:default: this machine has NVIDIA H100" in said
    assert TOO_OLD in said
    assert not list(kiln.root.glob("images/app/*.lock.json"))


@pytest.mark.slow
def test_ngc_is_judged_before_it_is_pulled_and_forward_compatibility_counts(
    kiln, docker, engine, registry, small_base, own_name, tmp_path
):
    ngc = f"{registry}/bases/{own_name}:1"
    stack = "NVIDIA_PYTORCH_VERSION=25.10 CUDA_VERSION=13.0.2.006 CUDA_DRIVER_VERSION=580.95.05"
    docker("build", "-t", ngc, "-", input=f"FROM {small_base}\nENV {stack}")
    docker("push", ngc)
    engine.untag(ngc)
    kiln.spec(f"base: {ngc}\ncertify: gpu", own_name)

    said = words(kiln("lock", status=2, **fake_gpus(tmp_path, "570.86.15", RTX_4090)))
    assert "forward compatibility is for data-centre GPUs only" in said
    assert "Getting" not in said
    kiln("lock", **fake_gpus(tmp_path, "535.104.05", H100))
    assert kiln.lock(own_name).base.gpu_stack["ngc"] == "25.10"


@pytest.mark.full
def test_a_cuda_that_only_the_lock_shows_is_left_out_then_and_refused_by_name(
    kiln, engine, small_base, own_name, tmp_path
):
    lines = f"FROM {small_base}", "ENV CUDA_VERSION=13.0", package("torch", "2.9+cu130")
    kiln.write(f"images/{own_name}/Dockerfile", "\n".join(lines).encode())
    kiln.spec("dockerfile: Dockerfile\ncertify: gpu", own_name)
    kiln.spec(f"base: {small_base}\ncertify: cpu", f"{own_name}-other")
    kiln.env |= fake_gpus(tmp_path, "570.86.15", H100)

    said = words(kiln("build"))
    assert said.count(f"Leaving out {own_name}:default") == 1
    image = f"torchkiln/{own_name}:default"
    assert not engine.config(image)
    assert engine.config(f"torchkiln/{own_name}-other:default")

    assert TOO_OLD in words(kiln("build", "--image", own_name))
    for selection in (["--image", own_name], ["--ref", image]):
        said = words(kiln("test", *selection, status=3))
        assert f"cannot use the GPUs here: this machine has {H100[0]} with {TOO_OLD}" in said
        assert "Checking" not in said
