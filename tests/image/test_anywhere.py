"""The image works away from the machine that built it, and can do what its base could."""

import json
import re
import shlex
from urllib.parse import urlsplit

import pytest

from torchkiln import bundled
from torchkiln.certify.faults import Fault
from torchkiln.checks.changes import changed, claims_of, gather_claims
from torchkiln.checks.gathering import gather_libraries, gathers
from torchkiln.engine import Engine
from torchkiln.engine.layers import history

PROXY_FILES = (
    "/etc/environment /etc/profile.d/* /etc/apt/apt.conf /etc/apt/apt.conf.d/* /etc/pip.conf "
    "/etc/xdg/pip/pip.conf /etc/gitconfig /etc/wgetrc /root/.gitconfig /root/.curlrc /root/.wgetrc "
    "/root/.npmrc /root/.pip/pip.conf /root/.config/pip/pip.conf"
)
PROXY_SETTING = r"""(?i)^\s*(?:export |Acquire::\w+::)?(?!no_)\w*proxy\b[\s="']+([^\s"';]+)"""
# A tool fails, or silently does without, if the file that one of these names is not there.
READ_BY_TOOLS = (
    r"\w*_(CERT|CERTS|CERT_FILE|CERT_DIR|CA_BUNDLE|CAINFO)|(PIP|UV)_(CONSTRAINT|CONFIG_FILE)"
    r"|LD_PRELOAD|VIRTUAL_ENV|CONDA_PREFIX|CUDA_(HOME|PATH)|CUDACXX|TRITON_PTXAS_PATH"
)
PREFIXES = r"\w+_(HOME|ROOT|PREFIX)"
MADE_BY_JOBS = r".*(CACHE|TMP|TEMP|LOG|OUT).*|(HF|TORCH|TRITON|XDG_\w+)_HOME|HOME"
# Jobs mount what they need elsewhere. Clusters mount the driver into the last two.
OF_THE_IMAGE = r"/(opt|etc|root|home|usr)/(?!local/nvidia/|local/cuda/compat/)"
OFFLINE = {"values": "1|(?i:true|yes|on)", "effect": "stops downloads"}
TASTES = json.loads(bundled.SLOW_SETTINGS.read_bytes()) | dict.fromkeys(
    ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE", "PIP_NO_INDEX"), OFFLINE
)
# A variable, a label, or a step that takes the flag out of a project's files.
NOT_A_COMPILATION = re.compile(r"#\(nop\)|^(ENV|ARG|LABEL) |\b(sed|grep|perl) [^&\n]*=native")
DRIVER_LIBRARY = r"lib(cuda|nvcuvid|nvidia-(ml|nvvm|ptxjitcompiler|encode))\.so[\d.]*"


def test_environment_works_anywhere(against_base):
    def faults(image):
        return {**proxies(image), **absent_paths(image), **matters_of_taste(image)}

    against_base(faults, "Remove the variable, or keep what it names in the image.")


def proxies(image):
    lines = image.shell(f"grep -sHi proxy {PROXY_FILES}", user="0").splitlines()
    places = [line.partition(":")[::2] for line in lines]
    places += [(name, f"{name}={value}") for name, value in image.config.env.items()]
    fix = (
        "Jobs run where it cannot be reached. "
        "Give it to builds alone, under `proxies` in ~/.docker/config.json."
    )
    return {
        f"{place} {host}": Fault(f"{place} names the proxy {host}", place, host, fix=fix)
        for place, text in places
        if (found := re.match(PROXY_SETTING, text)) and (host := host_of(found[1]))
    }


def host_of(address):
    """The host in a proxy's address. None for a word such as DIRECT or false."""
    if re.fullmatch(r"(\w+://)?(.*@)?[\w.-]+(:\d+)?/?", address) and re.search("[.:]", address):
        return urlsplit(address if "://" in address else f"//{address}").hostname
    return None


def absent_paths(image):
    volumes = tuple(f"{each.rstrip('/')}/" for each in image.config.runtime.get("Volumes", ()))
    named = [
        (name, path)
        for name, value in image.config.env.items()
        for path in re.split("[: ]" if name == "LD_PRELOAD" else ":", value)
        if re.fullmatch(r"/[^\s$%*{]+", path) and not f"{path}/".startswith(volumes)
        if re.fullmatch(READ_BY_TOOLS, name)
        or (re.match(OF_THE_IMAGE, path) and not re.fullmatch(MADE_BY_JOBS, name))
    ]
    paths = shlex.join(sorted({path for _, path in named}))
    absent = image.shell(f'for path in {paths}; do [ -r "$path" ] || echo "$path"; done').split()
    return {
        f"{name} {path}": Fault(
            f"{name} names {path}, which is not there, or not for other users",
            name,
            path,
            is_warning=not re.fullmatch(f"{READ_BY_TOOLS}|{PREFIXES}", name),
        )
        for name, path in named
        if path in absent
    }


def matters_of_taste(image):
    fix = "If not every job wants that, set it where jobs launch."
    return {
        name: Fault(
            f"the image sets {name}={value}, which {row['effect']}", name, fix=fix, is_warning=True
        )
        for name, value in image.config.env.items()
        if (row := TASTES.get(name)) and re.fullmatch(row["values"], value)
    }


@gathers(lambda image, base, expected: base and image.ask("abilities"))
def test_base_still_works(against_base, image, base, expected):
    if base is None:
        pytest.skip("no base was named with --base")
    lost = {name: error for name, error in image.ask("abilities").items() if error}
    faults = [
        # Python falls back to UTF-8 without its locale, and most jobs never notice.
        Fault(f"{name}: {error}", name.split()[-1], is_warning=name == "use its locale")
        for name, error in lost.items()
        if not base.ask("abilities")[name]
    ]
    faults += gpu_access_lost(image.config, base.config)
    # The commands of a package go with it, when a step removes or upgrades that.
    packages, apt = changed(image, base), base.inventory.apt.keys() - image.inventory.apt.keys()
    faults += [
        Fault(f"run {name}, which is gone", name, command.file, is_warning=command.from_apt)
        for name, command in base.commands.items()
        if name not in image.commands
        and (not apt if command.from_apt else command.package not in packages)
    ]
    fix = "Look for the step that removed or replaced what that needs."
    against_base.report(faults, fix, "Unlike in the base, a job cannot {}")


def gpu_access_lost(image, base):
    """The faults in the variables by which NVIDIA's runtime and enroot decide what to mount."""
    fix = "Leave it as the base has it."
    devices, parts = "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"
    if base.env.get(devices) == "all" != image.env.get(devices):
        yield Fault(f"get all its GPUs: {devices} is {image.env.get(devices)!r}", devices, fix=fix)
    before, after = (
        set((each.env.get(parts) or "compute,utility").split(",")) for each in (base, image)
    )
    if "all" not in after and ({"compute", "utility"} - after) & (before | {"compute"}):
        yield Fault(f"get the driver's libraries: {parts} is {image.env[parts]}", parts, fix=fix)


@gathers(gather_claims)
def test_code_runs_on_any_cpu(against_base, image, base, expected):
    """Nothing is compiled with -march=native. A `pip` step's builds are judged as they compile."""
    faults = [
        Fault(f"{files[0]} was compiled with -march=native", name, *files)
        for name, found in claims_of(image, base).items()
        if name not in expected.built_from_source and (files := found["native"])
    ]
    before = history(Engine(), expected.base_reference) if base else []
    faults += [
        Fault(f"step {number} of the history has {found[0]}", found[0])
        for number, step in enumerate(history(Engine(), expected.reference), start=1)
        if step not in before and not NOT_A_COMPILATION.search(step)
        if (found := re.search(r"-m(arch|cpu)=native\b", step))
    ]
    fix = (
        "That is for the builder's CPU, and another ends the job with `Illegal instruction`. "
        "Name the oldest that you have, as in -march=x86-64-v3."
    )
    against_base.report(faults, fix)


@gathers(gather_libraries)
def test_no_driver_is_baked_in(against_base):
    def driver_files(image):
        # An engine whose default runtime is NVIDIA's mounts the host's driver into every container.
        mounted = image.shell("cut -d' ' -f5 /proc/self/mountinfo").split()
        folders = tuple(f"{mount}/" for mount in mounted)
        return {
            name: Fault(
                f"the loader takes {name} from the image, at {file}",
                file,
                name,
                is_warning="/compat/" in file,  # right for some hosts, which a team may have
            )
            for name, (file, _) in image.libraries.found.items()
            if re.fullmatch(DRIVER_LIBRARY, name) and not f"{file}/".startswith(folders)
        }

    fix = (
        "It has to match each host's kernel module, so the container runtime mounts it. "
        "Remove the driver's packages, and keep link stubs off the loader's path."
    )
    against_base(driver_files, fix)
