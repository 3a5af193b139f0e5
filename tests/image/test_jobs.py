"""The image works as jobs really run: an unknown UID, a read-only root, someone's home."""

import re
import shlex

from torchkiln.certify.faults import Fault
from torchkiln.errors import tail

CACHE_VARIABLE = r"(HF|TORCH|TRITON)_HOME|TORCH_EXTENSIONS_DIR|TMPDIR|\w+_CACHE(_DIR|_HOME|_PATH)?"
FINDS_TORCH = "import importlib.util as u; print('torch is', u.find_spec('torch').origin)"
# An entrypoint that ends by running its arguments. Any other starts an application.
HANDS_OVER = r"""(?m)(^|[;&|]|\bexec\b|\bthen\b|\bgosu \S+|\s--)\s*"?\$\{?[@*]"""
WRAPPERS = ("env", "tini", "dumb-init", "docker-init")


def test_any_user_can_work(host, expected, inherited):
    assert host.check_output("id -u") != "0", "This check has to run as an unprivileged user."
    named = host.run("python3 -c 'import getpass; getpass.getuser()'")
    assert named.succeeded, (
        f"A UID without a passwd entry has no name: {tail(named.stderr, 1)}. Leave USERNAME set."
    )
    cache = host.run('mkdir -p "$HOME/.cache" && touch "$HOME/.cache/probe"')
    assert cache.succeeded, (
        f"No cache is writable on a read-only root: {cache.stderr.strip()}. Keep HOME under /tmp."
    )
    if expected.image:
        recipes = host.run("recipes --help")
        assert recipes.succeeded, f"The `recipes` command does not start: {recipes.stderr}"
    elif unset := [name for name in ("HOME", "USERNAME") if name not in expected.config.env]:
        inherited(f"It works only if the launch sets {' and '.join(unset)}, as torchkiln's does.")


def test_caches_are_writable(against_base, image, plain_run):
    def unwritable_caches(examined):
        return refusals(caches_of(examined.config), examined.shell)

    against_base(unwritable_caches, "Point it below /tmp, and let jobs mount a volume there.")
    # Our launchers mount a /tmp of their own, which hides what root left in the image's.
    caches = caches_of(image.config) | {"~/.cache": f"{image.config.env.get('HOME')}/.cache"}
    below_tmp = {name: folder for name, folder in caches.items() if folder.startswith("/tmp/")}
    left = refusals(below_tmp, plain_run)
    against_base.report(left.values(), "A step made it as root: remove it in that step.")


def caches_of(config):
    volumes = tuple(f"{volume.rstrip('/')}/" for volume in config.runtime.get("Volumes", ()))
    return {
        name: folder
        for name, folder in config.env.items()
        if re.fullmatch(CACHE_VARIABLE, name)
        and folder.startswith("/")
        and not f"{folder}/".startswith(volumes)
    }


def refusals(caches, shell):
    return {
        f"{name}={folder}": Fault(
            f"{name} is {folder}, where a job cannot write ({refusal})", name, folder
        )
        for name, folder in caches.items()
        if (
            output := shell(f"mkdir -p {shlex.quote(folder)} && touch {shlex.quote(folder)}/.probe")
        )
        and (refusal := output.rpartition(": ")[2].strip())
    }


def test_home_cannot_shadow(host, expected, inherited):
    """Apptainer and enroot mount the user's home, with all that they ever installed there."""
    found = host.check_output(
        "export HOME=/tmp/someone; site=$(python3 -m site --user-site); mkdir -p $site/torch; "
        "touch $site/torch/__init__.py; python3 -c %s",
        FINDS_TORCH,
    )
    assert "/tmp/someone" not in found, (
        "A package in the user's ~/.local hides the image's own. Leave PYTHONNOUSERSITE at 1."
    )
    if not expected.image and "PYTHONNOUSERSITE" not in expected.config.env:
        inherited("Only if the launch sets PYTHONNOUSERSITE=1, as torchkiln's does.")


def test_starts_with_and_without_entrypoint(host, expected, launch):
    """Docker runs the entrypoint. Kubernetes' `command`, pyxis and `apptainer exec` skip it."""
    direct = host.run("python3 -c %s", FINDS_TORCH)
    assert direct.succeeded, (
        f"Without the entrypoint Python finds no torch: {tail(direct.stderr, 1)}. "
        "Set paths with an `env` step, not in an entrypoint or a shell's profile."
    )
    if not (entrypoint := expected.config.entrypoint):
        return
    script = host.run('head -c 100000 "$(command -v -- %s)"', entrypoint[0]).stdout_bytes
    text = script.decode(errors="replace") if script.startswith(b"#!") else " ".join(entrypoint)
    is_wrapper = re.search(HANDS_OVER, text) or entrypoint[0].rpartition("/")[2] in WRAPPERS
    seconds = 120 if is_wrapper else 5
    outcome = launch("python3", "-c", FINDS_TORCH, entrypoint=entrypoint, seconds=seconds)
    if found := re.search(r"(?m)^torch is /.*", outcome.output):
        assert found[0] == direct.stdout.splitlines()[-1], (
            f"With the entrypoint {found[0]}; without it {direct.stdout.strip()}. "
            "Set paths with an `env` step, so that every launcher finds the same."
        )
        return
    cannot_start = outcome.status in (126, 127) or (
        outcome.status and re.search("Permission denied|Read-only file system", outcome.output)
    )
    is_application = not (is_wrapper or cannot_start)
    assert is_application, (
        f"The entrypoint {entrypoint[0]} ends with status {outcome.status} and does not run its "
        f"command: {tail(outcome.output, 3)}\nIt has to work for any UID on a read-only root."
    )


def test_compiler_works(against_base):
    """torch.compile, Triton and DeepSpeed all compile against Python's headers while a job runs."""
    script = """
        cd "$(mktemp -d -p /tmp)" && echo '#include <Python.h>' | tee one.c > two.cpp
        headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
        ${CC:-gcc} -c -fPIC -I"$headers" one.c &&
            ${CXX:-g++} -shared -fPIC -I"$headers" one.o two.cpp -o both.so && echo compiled
    """

    def no_compiler(image):
        output = image.shell(script).strip()
        return {} if output.endswith("compiled") else {"": f"nothing compiles: {tail(output, 3)}"}

    against_base(no_compiler, "Keep gcc, g++ and Python's headers in the image.")
