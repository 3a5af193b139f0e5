"""What a source build is compiled for: the fleet's GPUs, and no one machine's CPU."""

import json
import re
import uuid

import pytest

from tests.support.packages import source_files, write_files
from tests.support.small_base import own_name  # noqa: F401

# It runs build.sh, and adds what that leaves in out/ to the wheel.
COMPILING = """
import subprocess
plain_wheel = build_wheel

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    subprocess.run(f"mkdir {folder}/ops.dist-info && cp METADATA $_", shell=True, executable="bash")
    return "ops.dist-info"

def build_wheel(folder, config_settings=None, metadata_directory=None):
    os.mkdir("out")
    subprocess.run(["bash", "-e", "build.sh"], check=True)
    name = plain_wheel(folder)
    with zipfile.ZipFile(f"{folder}/{name}", "a") as wheel:
        for file in os.listdir("out"):
            wheel.write(f"out/{file}", f"ops_data/{file}")
    return name
"""
LIBRARY = "-shared -fPIC ops.c -o out/ops.so"
REPORT = 'echo "$FORCE_CUDA|$TORCH_CUDA_ARCH_LIST|$CUDAARCHS" > out/variables'
DATA = "/usr/local/lib/python3.11/dist-packages/ops_data"


@pytest.fixture
def build(kiln, own_name):  # noqa: F811
    nonce = uuid.uuid4()  # no store and no build cache has seen this source

    def run(script, files=(), base="cpu", options=None, before=(), status=0):
        source = source_files("ops", "1.0", code=f"NONCE = '{nonce}'\n")
        source["backend.py"] += COMPILING
        source |= {"build.sh": script, "ops.c": "int twice(int n) { return 2 * n; }\n"}
        write_files(kiln.root / f"images/{own_name}/ops", source | dict.fromkeys(files, ""))
        steps = [*before, {"pip": "./ops", "build": options}]
        kiln.spec(json.dumps({"base": base, "certify": "cpu", "steps": steps}), own_name)
        return " ".join(kiln("build", status=status).err.split())

    run.image = f"torchkiln/{own_name}:default"
    return run


def test_code_for_the_builders_cpu_is_refused_until_it_is_allowed(build):
    script = f"echo -march=native > flags; /usr/bin/cc -O2 -flto -s @flags {LIBRARY}"

    for _ in range(2):  # a refused wheel is not kept
        error = build(script, status=1)
        assert "image.yaml:1: ops compiled ops_data/ops.so with -march=native" in error
    assert "`build: {allow: native-cpu}`" in error
    build(script, options={"allow": "native-cpu"})


def test_a_portable_build_on_a_cpu_base_raises_no_alarm_and_gets_no_gpu_variables(build, run_in):
    probe = "gcc -march=native -c ops.c -o probe.o"
    script = f"{probe}; g++ -xc -mtune=native {LIBRARY}; {REPORT}"

    build(script, ["csrc/kernel.cu"])

    assert run_in(build.image, "cat", f"{DATA}/variables") == "||\n"
    assert run_in(build.image, "sh", "-c", "find /usr/bin -name '*.unwrapped'") == ""


def test_a_builds_variables_are_expanded_or_kept_as_text(build, run_in):
    env = {"ONE": {"expand": "$PREFIX/lib"}, "OTHER": {"text": "$ORIGIN"}}
    before = [{"env": {"PREFIX": "/opt/mpi"}}]

    build('echo "$ONE $OTHER" > out/variables', options={"env": env}, before=before)

    assert run_in(build.image, "cat", f"{DATA}/variables") == "/opt/mpi/lib $ORIGIN\n"


def test_a_failed_source_build_is_explained(build):
    error = build("echo '#include <libaio.h>' | gcc -xc -", status=1)

    assert "Building the wheel of ops failed" in error
    assert "Likely cause: DeepSpeed compiles its async_io operator against libaio" in error


def test_a_failed_run_step_is_explained_from_all_of_its_output(build):
    script = [
        "echo sympy==1.14.0 > /tmp/constraint.txt",
        "PIP_CONSTRAINT=/tmp/constraint.txt pip install --no-index sympy==1.0 || seq 40",
        "exit 1",
    ]

    error = build("", before=[{"run": script}], status=1)

    assert "Earlier in its output: The user requested (constraint) sympy==1.14.0" in error
    assert "Install the package in a `pip` step" in error


def test_an_unknown_failure_gets_no_cause(build):
    error = build("", before=[{"run": "echo 'a.so: undefined symbol: ours'; exit 1"}], status=1)

    assert "undefined symbol: ours" in error
    assert "Likely cause" not in error


@pytest.mark.cuda
def test_cuda_sources_that_were_left_out_are_refused_until_that_is_allowed(build, run_in):
    script = f"gcc {LIBRARY}; {REPORT}"

    error = build(script, ["csrc/kernel.cu"], "cuda", status=1)
    build(script, base="cuda", options={"allow": "no-gpu-code"})

    assert "ops has CUDA sources, such as csrc/kernel.cu, but its wheel has no GPU code" in error
    assert "`build: {allow: no-gpu-code}`" in error
    assert run_in(build.image, "cat", f"{DATA}/variables").startswith("|7.5 ")


@pytest.mark.cuda
def test_the_architectures_come_from_the_spec_or_the_fleet_or_torch(build, kiln, run_in):
    def variables(**options):
        build(REPORT, ["tests/kernel.cu", "third_party/cub/scan.cu"], "cuda", **options)
        return run_in(build.image, "cat", f"{DATA}/variables").strip().split("|")

    force, listed, for_cmake = variables()
    assert (force, listed) == ("1", "7.5 8.0 8.6 9.0 10.0 12.0")
    assert re.findall(r"\d+", for_cmake) == listed.replace(".", "").split()

    [lock] = kiln.root.glob("images/*/default.lock.json")
    locked = lock.read_text()
    pools = [{"gpu": gpu, "driver": "580"} for gpu in ("H100", "L40S", "V100")]
    kiln.write("torchkiln.yaml", json.dumps({"fleet": pools}))
    assert variables() == ["1", "8.9 9.0", "89-real;90-real"]
    assert lock.read_text() == locked

    step = {"env": {"TORCH_CUDA_ARCH_LIST": "8.0+PTX"}}
    assert variables(before=[step], options={"env": {"FORCE_CUDA": "0"}}) == ["0", "8.0+PTX", "80"]
