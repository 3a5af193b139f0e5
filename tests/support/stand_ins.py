"""Builds stand-ins for NGC's generations, and serves them as multi-platform indexes."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass, replace

from tests.support.workspace import REPOSITORY
from torchkiln.build.site import StepLabel
from torchkiln.hashing import canonical_json
from torchkiln.registry import Manifest
from torchkiln.spec.builtin_bases import PYTHON

SOURCE = REPOSITORY / "tests/e2e/stand_in"


@dataclass(frozen=True)
class Generation:
    variable: str
    attribute: str
    metadata: str
    constraints: str | None
    dead_index: bool
    stack: dict
    gpu_packages: dict
    """The requirements of those that are imitated. Real ones are in stand_in/packages/."""


def stack(cuda, driver, cudnn, nccl, architectures):
    names = [
        "CUDA_VERSION",
        "CUDA_DRIVER_VERSION",
        "CUDNN_VERSION",
        "NCCL_VERSION",
        "TORCH_CUDA_ARCH_LIST",
    ]
    return dict(zip(names, [cuda, driver, cudnn, nccl, architectures], strict=True))


GENERATIONS = {
    "24.02": Generation(
        *["2.3.0a0+ebedce2"] * 3,
        constraints=None,
        dead_index=True,
        stack=stack("12.3.2.001", "545.23.08", "9.0.0.306", "2.19.4", "7.0 7.5 8.0 8.6 9.0+PTX"),
        gpu_packages={
            "cudf==23.12.0": [
                *("pyarrow==14.*", "pandas>=1.3,<1.6.0dev0", "protobuf>=4.21,<5"),
                *("numpy>=1.21,<1.25", "fsspec>=0.6.0", "rich"),
            ],
            "dask-cudf==23.12.0": ["cudf==23.12.*", "pandas>=1.3,<1.6.0dev0"],
            "cuml==23.12.0": ["cudf==23.12.*", "dask-cudf==23.12.*"],
            "cugraph==23.12.0": ["cudf==23.12.*", "dask-cudf==23.12.*"],
            "cugraph-service-server==23.12.0": ["cudf==23.12.*", "cugraph==23.12.*"],
            "transformer-engine==1.3.0+5b90b7f": ["torch", "pydantic"],
        },
    ),
    "25.06": Generation(
        "2.8.0a0+5228986",
        "2.8.0a0+5228986c39.nv25.06",
        "2.8.0a0+5228986c39.nv25.6",
        constraints="pyyaml==6.0.1\nfsspec==2026.9.0\npackaging==23.2\n",
        dead_index=True,
        stack=stack("12.9.1.010", "575.57.08", "9.10.2", "2.27.3", "7.5 8.0 8.6 9.0 10.0 12.0+PTX"),
        gpu_packages={
            "cudf==25.4.0": [
                *("pyarrow>=14.0.0,<20.0.0a0", "pandas>=2.0,<2.2.4dev0", "pylibcudf==25.4.*"),
                *("numpy>=1.23,<3.0a0", "fsspec>=0.6.0", "rich"),
            ],
            "pylibcudf==25.4.0": ["pyarrow>=14.0.0,<20.0.0a0"],
            "dask-cudf==25.4.0": ["cudf==25.4.*", "pandas>=2.0,<2.2.4dev0"],
            "cuml==25.4.0": ["cudf==25.4.*", "dask-cudf==25.4.*"],
            "cugraph==25.4.0": ["cudf==25.4.*", "dask-cudf==25.4.*"],
            "transformer-engine==2.4.0+3cd6870": ["torch", "packaging"],
        },
    ),
    "26.10": Generation(
        "2.15.0a0+875d815",
        "2.15.0a0+875d815502.nv26.10",
        "2.15.0a0+875d815502.nv26.10.1",
        constraints="",
        dead_index=False,
        stack=stack("13.4.3.001", "615.71.09", "9.27.0", "2.32.3", "7.5 8.0 8.6 9.0 10.0 12.0+PTX"),
        gpu_packages={
            "torchtitan==0.3.0": ["datasets>=3.6.0,<4.8.0", "wandb"],
            "transformer-engine==2.18.0": ["torch", "pydantic", "packaging"],
        },
    ),
}


def with_packages(version, wheels):
    """Download the generation's packages. A constraint file that has pins then pins them all."""
    generation, listed = GENERATIONS[version], SOURCE / f"packages/{version}.txt"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={wheels}"]
    download += ["--only-binary=:all:", f"--python-version={PYTHON}", f"--requirement={listed}"]
    subprocess.run(download, check=True, timeout=900)
    if not generation.constraints:
        return generation
    pins = [*listed.read_text().splitlines(), *generation.gpu_packages, "pyyaml==6.0.1"]
    return replace(generation, constraints="\n".join(pins) + "\n")


def publish_stand_in(site, repository, cpu_base, version, folder, has_packages=False):
    """Afterwards the engine has it under no name, so torchkiln has to pull it."""
    context = shutil.copytree(SOURCE, folder / "context")
    (context / "wheels").mkdir()
    if has_packages:
        generation = with_packages(version, context / "wheels")
    else:
        generation = replace(GENERATIONS[version], gpu_packages={})
    (context / "traits.json").write_text(json.dumps(asdict(generation)))
    env = generation.stack | {
        "NVIDIA_PYTORCH_VERSION": version,
        "PYTORCH_VERSION": generation.variable,
    }
    if generation.constraints is not None:
        env["PIP_CONSTRAINT"] = "/etc/pip/constraint.txt"
    lines = [f'ENV {name}="{value}"\n' for name, value in env.items()]
    (folder / "Dockerfile").write_text((context / "Dockerfile").read_text() + "".join(lines))
    local, platform = f"torchkiln/stand-in:{version}", site.engine.platform
    options = {"platform": platform, "tag": local, "arguments": {"CPU_BASE": cpu_base}}
    site.build(folder, lambda instruction: StepLabel(instruction.text), print, **options)
    site.engine.push(local, repository.reference.with_tag(f"native-{version}"), print)
    site.engine.untag(local)

    native = repository.manifest(f"native-{version}")
    manifests = {
        platform: native,
        other_platform(platform): relabelled(repository, native, platform),
    }
    entries = [
        {
            "mediaType": manifest.media_type,
            "digest": manifest.digest,
            "size": len(manifest.content),
            "platform": {"os": "linux", "architecture": name.removeprefix("linux/")},
        }
        for name, manifest in manifests.items()
    ]
    kind = "application/vnd.docker.distribution.manifest.list.v2+json"
    index = {"schemaVersion": 2, "mediaType": kind, "manifests": entries[::-1]}
    repository.put_manifest(f"{version}-py3", Manifest(canonical_json(index), kind))


def other_platform(platform):
    return {"linux/amd64": "linux/arm64", "linux/arm64": "linux/amd64"}[platform]


def relabelled(repository, manifest, platform):
    """The same layers, labelled as the other platform's, since we have no machine of that kind."""
    data = manifest.data
    config = json.loads(repository.blob(data["config"]["digest"]))
    config["architecture"] = other_platform(platform).removeprefix("linux/")
    data["config"] = repository.put_blob(data["config"]["mediaType"], canonical_json(config))
    repository.put_manifest("foreign", other := Manifest(canonical_json(data), manifest.media_type))
    return other
