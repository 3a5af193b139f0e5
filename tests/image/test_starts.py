"""Every way of starting gives the same job.

Docker runs the entrypoint. Kubernetes' `command`, pyxis and `apptainer exec` skip it.
"""

import re
import shlex

from torchkiln.certify.faults import Fault
from torchkiln.errors import tail

FINDS_TORCH = "import importlib.util as u; print('torch is', u.find_spec('torch').origin)"
# An entrypoint that ends by running its arguments. Any other starts an application.
HANDS_OVER = r"""(?m)(^|[;&|]|\bexec\b|\bthen\b|\bgosu \S+|\s--)\s*"?\$\{?[@*]"""
WRAPPERS = ("env", "tini", "dumb-init", "docker-init")
# Every new venv has its own of these.
OF_A_VENV = {"pip", "setuptools", "pkg_resources", "_distutils_hack", "wheel", "_virtualenv"}
OF_A_SHELL = {"_", "SHLVL", "PWD", "OLDPWD", "HOSTNAME", "LC_CTYPE"}
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
USE_ENV = "Set it with an `env` step, which holds however the job is started."


def is_wrapper(image):
    program, *_ = words = image.config.entrypoint
    script = image.shell(f'head -c 100000 "$(command -v -- {shlex.quote(program)})"')
    text = script if script.startswith("#!") else " ".join(words)
    return bool(re.search(HANDS_OVER, text)) or program.rpartition("/")[2] in WRAPPERS


def jobs(image):
    """What a job sees, by the way it was started."""
    words = image.config.entrypoint
    arguments = ["wrapper" if is_wrapper(image) else "unknown", *words] if words else []
    return image.ask("ways_to_start", arguments)


def test_starts_with_and_without_entrypoint(host, image, expected, launch):
    direct = host.run("python3 -c %s", FINDS_TORCH)
    assert direct.succeeded, (
        f"Without the entrypoint Python finds no torch: {tail(direct.stderr, 1)}. "
        "Set paths with an `env` step, not in an entrypoint or a shell's profile."
    )
    if not (entrypoint := expected.config.entrypoint):
        return
    hands_over = is_wrapper(image)
    seconds = 120 if hands_over else 5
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
    is_application = not (hands_over or cannot_start)
    assert is_application, (
        f"The entrypoint {entrypoint[0]} ends with status {outcome.status} and does not run its "
        f"command: {tail(outcome.output, 3)}\nIt has to work for any UID on a read-only root."
    )


def test_every_start_gives_one_job(against_base):
    def differences(image):
        found = dict(jobs(image))
        plain, faults = found.pop("no entrypoint", None), {}
        for way, job in found.items():
            usual = plain if way == "the entrypoint" else found.get("python3")
            if usual and (difference := other_python(usual, job)):
                text = f"{way} runs {job['python']}, {difference}"
                faults[way] = Fault(text, way.removeprefix("the "), is_warning=way == "pip")
        if plain and "the entrypoint" in found:
            faults |= variables_of_the_entrypoint(plain["env"], found["the entrypoint"]["env"])
        return faults

    fix = (
        "Install into the base's Python, or give the venv a copy of the command that names the "
        "venv's Python. Set paths with an `env` step."
    )
    against_base(differences, fix, usual=True)


def other_python(usual, job):
    if job["version"] != usual["version"]:
        return f"which is Python {job['version']}, and python3 is {usual['version']}"
    ours, theirs = usual["modules"], job["modules"]
    names = [name for name in {*ours, *theirs} - OF_A_VENV if ours.get(name) != theirs.get(name)]
    if not (name := min(names, key=lambda name: (name in theirs, name), default=None)):
        return None
    there = f"finds {name} in {theirs[name]}" if name in theirs else f"lacks {name}"
    here = f"has it in {ours[name]}" if name in ours else "lacks it"
    more = f", among {len(names)} differences" if names[1:] else ""
    return f"which {there}, while python3 {here}{more}"


def variables_of_the_entrypoint(plain, through):
    return {
        name: Fault(
            f"only the entrypoint {'changes' if name in plain else 'sets'} {name}",
            name,
            fix=USE_ENV,
            is_warning=name not in SEARCH_PATHS,
        )
        for name in {*plain, *through} - OF_A_SHELL
        if plain.get(name) != through.get(name) and not name.startswith("_")
    }


def test_sigterm_reaches_the_job(against_base):
    """A scheduler sends it before it preempts a job, so that the job can save."""

    def faults(image):
        signal, found = image.config.runtime.get("StopSignal", "SIGTERM"), {}
        if signal.removeprefix("SIG") not in ("TERM", "15"):
            text = f"the engine stops this image with {signal}"
            found["signal"] = Fault(text, signal, fix="Remove its STOPSIGNAL.", is_warning=True)
        if job := jobs(image).get("the entrypoint"):
            program = image.config.entrypoint[0]
            if not job["signalled"]:
                found["deaf"] = Fault(f"the entrypoint {program} does not pass SIGTERM on", program)
            elif not job["saved"]:
                text = f"the entrypoint {program} exits on SIGTERM before the job has saved"
                found["early"] = Fault(text, program)
            if job["hides_failure"]:
                text = f"the entrypoint {program} exits with 0 when the job has failed"
                found["status"] = Fault(text, program)
        return found

    against_base(faults, 'End the script with `exec "$@"`.')
