"""Runs while a stand-in is built, and gives it the traits in traits.json."""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
TRAITS = json.loads(Path(__file__).with_name("traits.json").read_text())


def replace_in(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def respell_torch():
    [info] = SITE.glob("torch-*.dist-info")
    real, version = info.name.removeprefix("torch-").removesuffix(".dist-info"), TRAITS["metadata"]
    replace_in(SITE / "torch/version.py", real, TRAITS["attribute"])
    replace_in(info / "METADATA", f"Version: {real}", f"Version: {version}")
    replace_in(info / "RECORD", info.name, f"torch-{version}.dist-info")
    info = Path(shutil.move(info, SITE / f"torch-{version}.dist-info"))
    (info / "direct_url.json").write_text('{"url": "file:///build/torch.whl", "archive_info": {}}')


def respell_pyyaml():
    """Debian 12 has 6.0. Ubuntu 24.04 has 6.0.1, which is enough for trl."""
    [info] = Path("/usr/lib/python3/dist-packages").glob("PyYAML-*")
    replace_in(info / "METADATA", "Version: 6.0\n", "Version: 6.0.1\n")
    shutil.move(info, info.with_name("PyYAML-6.0.1.dist-info"))


def add_distribution(name, version, needs, file):
    (info := SITE / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {need}" for need in needs]
    (info / "METADATA").write_text("\n".join(fields) + "\n")
    files = [file.relative_to(SITE), f"{info.name}/METADATA", f"{info.name}/RECORD"]
    (info / "RECORD").write_text("".join(f"{each},,\n" for each in files))
    return info


def add_gpu_packages():
    """Each has the real one's requirements, and a module that cannot load without a driver."""
    for pin, needs in TRAITS["gpu_packages"].items():
        name, version = pin.split("==")
        (folder := SITE / name.replace("-", "_")).mkdir()
        (folder / "__init__.py").write_text('import ctypes\n\nctypes.CDLL("libcuda.so.1")\n')
        add_distribution(name, version, needs, folder / "__init__.py")


def add_cuda_libraries():
    """Empty ones, for bitsandbytes to link against. They need a driver, so they never load."""

    def link(file, *libraries):
        flags = [f"-Wl,-soname,{file.name}", "-Wl,--no-as-needed", *libraries]
        subprocess.run(
            ["gcc", "-shared", "-xc", os.devnull, "-xnone", "-o", file, *flags], check=True
        )

    major = TRAITS["stack"]["CUDA_VERSION"].partition(".")[0]
    (folder := Path("/usr/local/cuda/lib64")).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        link(driver := Path(scratch, "libcuda.so.1"))
        for name in ("cudart", "cublas", "cublasLt"):
            link(folder / f"lib{name}.so.{major}", driver)
    Path("/etc/ld.so.conf.d/cuda.conf").write_text(f"{folder}\n")
    subprocess.run(["ldconfig"], check=True)


def add_vendor_package():
    """Linked against torch, and in conflict from the start, so that `pip check` fails."""
    link = ["-Wl,--no-as-needed", f"-L{SITE}/torch/lib", "-lc10"]
    library = SITE / "vendor_kernels.so"
    subprocess.run(["g++", "-shared", "-xc++", "/dev/null", "-o", library, *link], check=True)
    info = add_distribution("vendor-kernels", "0.1", ["torch", "sympy<1", "networkx<3.7"], library)
    (info / "direct_url.json").write_text('{"url": "file:///opt/kernels", "dir_info": {}}')


def configure_pip():
    if TRAITS["constraints"] is not None:
        Path("/etc/pip").mkdir()
        Path("/etc/pip/constraint.txt").write_text(TRAITS["constraints"])
    for name in ("/etc/pip.conf", "/root/.config/pip/pip.conf") if TRAITS["dead_index"] else ():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("[global]\nextra-index-url = http://127.0.0.1:1/retired\n")


respell_torch()
respell_pyyaml()
if TRAITS["gpu_packages"]:
    add_gpu_packages()
    add_cuda_libraries()
add_vendor_package()
configure_pip()
