"""The shipped specs on stand-ins for NGC, reached through the `mirrors` setting."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from packaging.version import Version

from tests.e2e.gallery.in_use import IN_USE
from tests.support.certifying import checks_of, only
from tests.support.packages import write_wheel
from tests.support.stand_ins import GENERATIONS, other_platform, publish_stand_in
from tests.support.workspace import REPOSITORY
from torchkiln.build.site import Site
from torchkiln.formats.checks import IMAGE_CHECKS, REQUIRED_RECIPES, SPEED_GATE
from torchkiln.reference import Reference
from torchkiln.registry import Repository
from torchkiln.spec.settings import load_settings
from torchkiln.spec.workspace import Workspace

pytestmark = pytest.mark.slow

QUICK = "25.06"
BASE = f"nvcr.io/nvidia/pytorch:{QUICK}-py3"


@pytest.fixture(scope="session")
def mirror(engine, registry, cpu_base, tmp_path_factory):
    """`mirror(version)` makes that stand-in once, and returns the repository that has it."""

    @cache
    def publish(version, has_packages=False):
        prefix = "with-packages" if has_packages else "stand-ins"
        repository = Repository(Reference.parse(f"{registry}/{prefix}/nvidia/pytorch"))
        site, folder = Site(engine, load_settings(REPOSITORY)), tmp_path_factory.mktemp("stand-in")
        publish_stand_in(site, repository, cpu_base, version, folder, has_packages)
        return repository

    return publish


@pytest.fixture
def mirrored(kiln, registry, mirror):
    kiln.write("torchkiln.yaml", f"mirrors:\n  nvcr.io: {registry}/stand-ins\n")
    mirror(QUICK)
    return kiln


def with_shipped_specs(kiln):
    shutil.copytree(REPOSITORY / "images", kiln.root / "images")
    spec = kiln.root / "images/pytorch/image.yaml"
    spec.write_text(spec.read_text().replace("certify: gpu", "certify: cpu"))
    return kiln


def selecting(kiln, *images):
    return [f"--image={name}:{kiln.version}" for name in images]


@pytest.fixture(scope="module", params=GENERATIONS)
def locked(request, new_kiln, registry, mirror):
    """The shipped specs, locked on a stand-in that has its generation's packages."""
    kiln = with_shipped_specs(new_kiln())
    kiln.write("torchkiln.yaml", f"mirrors:\n  nvcr.io: {registry}/with-packages\n")
    kiln.version, kiln.source = request.param, mirror(request.param, has_packages=True)
    kiln.locking = kiln("lock", "--strict", *selecting(kiln, "pytorch", "nlp", "llm"))
    return kiln


@pytest.fixture(scope="module")
def published(locked):
    """With llm published, which has the checks of nlp too."""
    locked.first_run = locked("build", "test", "push", "--locked", *selecting(locked, "llm"))
    return locked


@pytest.mark.full
def test_the_shipped_specs_lock_with_no_warning_and_no_downgrade(locked):
    assert re.findall(r"(?m)^images/.*", locked.locking.err) == []
    sections = [s for name in ("nlp", "llm") for s in locked.lock(name, locked.version).sections]
    moves = [(p.name, p.replaces, p.version) for s in sections for p in s.added if p.replaces]
    assert moves
    assert [move for move in moves if Version(move[2]) < Version(move[1])] == []
    trl = Version(locked.added("llm", locked.version)["trl"])
    assert trl >= Version("0.28" if locked.version == "24.02" else "1.21")


@pytest.mark.full
def test_trl_trains_although_transformer_engine_cannot_load(published):
    certificate = published("verify", f"llm:{published.version}", "--json").json
    checks = {c["name"]: c for results in certificate["results"] for c in results["checks"]}
    for name in ("libraries-train", "llm/test_llm.py::test_dpo_takes_a_step", "lora"):
        statuses = [
            c["status"] for r in certificate["results"] for c in r["checks"] if c["name"] == name
        ]
        assert "passed" in statuses, name
    assert [name for name, check in checks.items() if check["status"] == "warning"] == []
    assert "the steps ran without transformer_engine" in checks["libraries-train"]["message"]
    assert "peft, transformer_engine" in checks["packages-import"]["message"]
    assert "libraries-train passed in part. Not tried" in published.first_run.out


@pytest.mark.full
def test_pip_moves_nothing_back_in_the_shipped_images(published, run_in):
    pip = ["pip", "install", "--dry-run", "--no-index", "transformers", "datasets", "trl", "wandb"]
    assert "Would install" not in run_in(f"torchkiln/llm:{published.version}", *pip)


@pytest.mark.full
def test_the_shipped_specs_go_from_lock_to_tag(locked, engine, run_in):
    kiln, version, source = locked, locked.version, locked.source
    torch = GENERATIONS[version].metadata
    kiln("build", "test", "push", "--locked", *selecting(kiln, "pytorch", "nlp"))

    base = kiln.lock("nlp", version).base
    assert (base.reference, base.packages["torch"]) == (
        f"nvcr.io/nvidia/pytorch:{version}-py3",
        torch,
    )
    assert base.digest == source.manifest(f"native-{version}").digest
    assert base.index_digest == source.manifest(f"{version}-py3").digest
    assert base.protected == ["numpy", "torch", "transformer-engine", "vendor-kernels"]
    assert "127.0.0.1" not in kiln.lock("nlp", version).dump()
    assert (Version(kiln.added("nlp", version)["transformers"]).major == 4) == (version == "24.02")

    image = f"torchkiln/nlp:{version}"
    assert engine.config(image).labels["org.opencontainers.image.version"] == version
    assert "banner, line 35" in (kiln.root / f"build/nlp/{version}/recipes.log").read_text()
    traits = run_in(image, "sh", "-c", "pip check; pip freeze; true")
    assert "vendor-kernels 0.1 has requirement sympy<1" in traits
    assert "torch @ file://" in traits

    certificate = kiln("verify", f"nlp:{version}", "--json").json
    assert (certificate["level"], certificate["base"].partition("@")[2]) == ("cpu", base.digest)
    assert certificate["results"][0]["packages"]["python"]["torch"] == torch
    facts = kiln(
        "diff", "nlp:cpu", f"{kiln.env['TORCHKILN_REGISTRY']}/nlp:{version}", "--json"
    ).json["facts"]
    stack = GENERATIONS[version].stack
    assert [facts[name][1] for name in ("CUDA", "cuDNN", "NCCL", "architectures")] == [
        stack[name]
        for name in ("CUDA_VERSION", "CUDNN_VERSION", "NCCL_VERSION", "TORCH_CUDA_ARCH_LIST")
    ]
    assert facts["least driver"] == [None, "580" if version == "26.10" else "525"]


def test_a_debian_package_without_record_is_upgraded_or_removed(mirrored, run_in):
    mirrored.spec(f"base: {BASE}\ncertify: cpu\nsteps: [pip: pyyaml>=6.0.2]")
    mirrored.spec("parent: app\nsteps: [uninstall: PyYAML]", "without")
    assert (
        "pyyaml 6.0.1 has no RECORD"
        in mirrored("build", "test", "--only", "packages-match-lock").err
    )
    version = run_in(
        "torchkiln/app:default", "python3", "-c", "import yaml; print(yaml.__version__)"
    )
    assert version.strip() == mirrored.added()["pyyaml"]
    pins = ["cat", "/etc/pip/constraint.txt"]
    assert f"pyyaml=={version}" in run_in("torchkiln/app:default", *pins)
    assert "pyyaml" not in run_in("torchkiln/without:default", *pins)
    script = "import importlib.util as u; print(u.find_spec('yaml'))"
    assert run_in("torchkiln/without:default", "python3", "-c", script) == "None\n"


def test_traps_are_refused_before_any_build_and_orphans_are_reported(mirrored):
    write_wheel(mirrored.root / "images/app", "audio", "1.0", ["torch>=2.8"])
    write_wheel(mirrored.root / "images/app", "networkx", "9.0")
    write_wheel(mirrored.root / "images/app", "torch", "3.0")

    def lock(wheel, status, more=""):
        mirrored.spec(f"base: {BASE}\ncertify: cpu\n{more}\nsteps: [pip: {wheel}-py3-none-any.whl]")
        return mirrored("build" if status else "lock", status=status).err

    assert "needs torch>=2.8, but the base ships torch 2.8.0a0+5228986c39.nv25.6" in lock(
        "audio-1.0", 2
    )
    assert "vendor-kernels 0.1, which is installed, needs networkx<3.7" in lock("networkx-9.0", 2)
    assert not list(mirrored.root.glob("build/*/*/build.log"))
    assert "This orphans vendor-kernels" in lock("torch-3.0", 0, "replace: torch")


def test_a_variant_for_another_platform_locks_its_wheels(mirrored, mirror, engine):
    platform = other_platform(engine.platform)
    mirrored.spec(f"base: {BASE}\ncertify: cpu\nplatform: {platform}\nsteps: [pip: safetensors]")
    assert f"Leaving out app:default: {platform}" in mirrored("lock", status=2).err
    mirrored("lock", "--all")
    lock = mirrored.lock()
    assert lock.base.digest != mirror(QUICK).manifest(f"native-{QUICK}").digest
    machine = {"linux/arm64": "aarch64", "linux/amd64": "x86_64"}[platform]
    assert machine in lock.sections[0].added[0].origin.file


def test_the_base_stays_at_its_digest_until_upgraded(mirrored, mirror):
    repository = mirror(QUICK)
    native = repository.manifest(f"native-{QUICK}")
    repository.put_manifest("moving", native)
    mirrored.spec("base: nvcr.io/nvidia/pytorch:moving\ncertify: cpu")
    mirrored("lock")
    repository.put_manifest(
        "moving", moved := type(native)(native.content + b"\n", native.media_type)
    )
    mirrored.spec("base: nvcr.io/nvidia/pytorch:moving\ncertify: cpu\nsteps: [uninstall: pip]")
    mirrored("lock", "render")
    assert (
        f"pytorch:moving@{native.digest} AS"
        in (mirrored.root / "build/app/default/Dockerfile").read_text()
    )
    mirrored("lock", "--upgrade")
    assert mirrored.lock().base.digest == moved.digest

    mirrored.spec("base: nvcr.io/nvidia/pytorch:absent\ncertify: cpu")
    assert "image.yaml:1: There is no image" in mirrored("lock", status=2).err


def test_bump_adds_the_newest_base_and_keeps_comments(mirrored, mirror):
    kiln, repository = with_shipped_specs(mirrored), mirror(QUICK)
    for tag in ("26.11-py3", "26.12-py3", "27.01-py3-igpu"):
        repository.put_manifest(tag, repository.manifest(f"{QUICK}-py3"))
    single = kiln.spec('# Ours.\nbase: "nvcr.io/nvidia/pytorch:26.10-py3"  # monthly\n', "single")
    late = kiln.spec(
        "parent: nlp\nsteps:\n  - run: 'true'  # new GPUs\n    only: [26.10]\n", "late"
    )
    pytorch = kiln.root / "images/pytorch/image.yaml"
    before = pytorch.read_text()

    listed = kiln("bump", "--no-edit", "--json").json
    assert [(each["variant"], each["newer"]) for each in listed] == [
        (name, ["26.11-py3", "26.12-py3"]) for name in ("pytorch:26.10", "single:default")
    ]
    assert "No base has a newer tag '30.01'" in kiln("bump", "--to", "30.01", status=2).err
    assert pytorch.read_text() == before
    kiln("bump")
    added = '  "26.12": {base: "nvcr.io/nvidia/pytorch:26.12-py3"}\n'
    assert pytorch.read_text() == before.replace("  cuda:", f"{added}  cuda:")
    assert single.read_text() == '# Ours.\nbase: "nvcr.io/nvidia/pytorch:26.12-py3"  # monthly\n'
    assert late.read_text().endswith('# new GPUs\n    only: [26.10, "26.12"]\n')
    for name in ("nlp", "llm"):
        variants = Workspace(kiln.root).variants(name)
        assert variants["26.12"].steps == variants["26.10"].steps
    assert [each["change"] for each in kiln("bump", "--json").json] == [None, None]


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_clean_images_raise_no_alarm_in_ten_runs(new_kiln, shipped, mirror):
    """Two at a time, so the speed gate sees a busier machine than the release that it compares with."""
    bases = [f"{mirror(version).reference}:{version}-py3" for version in GENERATIONS]
    in_use = {fault.check for fault in IN_USE.values()}
    wanted = only([*IMAGE_CHECKS, *in_use, *REQUIRED_RECIPES, SPEED_GATE])

    def ten_runs(image, spec):
        kiln = new_kiln()
        kiln.env = shipped.env
        kiln.spec(f"{spec}\nvariants: [cpu]\ncertify: cpu", image)
        kiln("build")
        return [checks_of(kiln("test", "--json", *wanted)) for _ in range(10)]

    specs = [("nlp", "base: cpu\nsteps: {pip: [transformers, accelerate, datasets]}")]
    specs += [("pytorch", f"base: '{base}'") for base in bases]
    with ThreadPoolExecutor(2) as pool:
        runs = [run for ten in pool.map(ten_runs, *zip(*specs, strict=True)) for run in ten]
    good = ("passed", "inherited")
    others = [
        {name: check["status"] for name, check in run.items() if check["status"] not in good}
        for run in runs
    ]
    # The cpu base has no CUDA, and the stand-ins have none of the libraries.
    assert others[:10] == [{"packages-import-with-a-gpu": "not-run"}] * 10
    assert others[10:] == [{"libraries-train": "not-run"}] * 10 * len(bases)
    assert all("baseline" in run[SPEED_GATE]["figures"] for run in runs)
