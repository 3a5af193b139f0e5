"""What was added can be used, and not only imported."""

import json

import pytest

from torchkiln.certify.faults import NOT_TRIED, Fault
from torchkiln.checks.changes import (
    ABSENT_MODULE,
    NEEDS_A_GPU,
    affected,
    claims_of,
    dependencies,
    gather_claims,
    letters,
    needing_a_gpu,
    not_tried,
)
from torchkiln.checks.examined import Attempt
from torchkiln.checks.gathering import gathers
from torchkiln.lock.environment import name_of, requirements_of
from torchkiln.lock.protection import protected_packages

TRAINING_LIBRARIES = (
    *("accelerate", "datasets", "diffusers", "lightning", "peft", "pytorch_lightning", "timm"),
    *("torchmetrics", "torchvision", "transformers", "trl", "webdataset"),
)
# What an operator includes when it compiles at first use, and the package that has it.
HEADER_PACKAGES = {
    "libaio.h": "libaio-dev",
    "liburing.h": "liburing-dev",
    "numa.h": "libnuma-dev",
    "infiniband/verbs.h": "libibverbs-dev",
}
BUILD_IT_WHOLE = (
    "Its build left the compiled part out. Build it in a `pip` step with `build`, "
    "and with the settings that its manual gives for that part."
)


def commands_to_start(image, base):
    touched, before = set(affected(image, base)), base.commands if base else {}
    # A system's programs are not run: some end other processes, whatever they are asked.
    return [
        name
        for name, command in image.commands.items()
        if not command.from_apt and (command != before.get(name) or command.package in touched)
    ]


def errors(image, names):
    """The attempts that failed, of those to start these commands."""
    files = {image.commands[name].file: name for name in names if name in image.commands}
    attempts = image.attempts("starting", files).items()
    return {files[file]: each for file, each in attempts if each.error}


@gathers(lambda image, base, expected: errors(image, commands_to_start(image, base)))
def test_commands_start(against_base, image, base, expected, record_property):
    names, needed = commands_to_start(image, base), dependencies(image, expected.asked)
    before = base.commands if base else {}

    def worked_before(name):
        return name in before and not errors(base, [name])

    def is_a_side_command(name):
        """Whether someone else's package has a main command that starts, beside this one."""
        package = image.commands[name].package
        is_published = package in {*expected.locked, *expected.from_an_index} or not expected.image
        own = [each for each in names if image.commands[each].package == package]
        main = [each for each in own if letters(each) == letters(package)]
        is_ours = package in expected.local_projects or not is_published
        return bool(main) and not is_ours and not errors(image, main)

    def fault(name, attempt):
        command = image.commands[name]
        lacks_a_module = attempt.error.startswith("ModuleNotFoundError")
        is_aside = command.package in needed or is_a_side_command(name)
        is_minor = lacks_a_module and is_aside and not worked_before(name)
        text = f"`{name} --help` fails: {attempt.error}"
        return Fault(text, name, command.file, command.package, is_warning=is_minor)

    record_property("not-tried", not_tried(needing_a_gpu(errors(image, names))))
    faults = {
        name: fault(name, attempt)
        for name, attempt in errors(image, names).items()
        if not NEEDS_A_GPU.search(attempt.error)
        and (worked_before(name) or not is_for_an_extra(image, name, attempt))
    }
    against_base(
        lambda examined: faults if examined is image else dict.fromkeys(errors(base, faults), ""),
        "Add what it lacks, or take a version that fits the image's other packages.",
        usual=True,
    )


def is_for_an_extra(image, name, attempt):
    """Whether a command belongs to an extra of its package that nobody asked for."""
    owner, absent = image.commands[name].package, ABSENT_MODULE.match(attempt.error)
    if not (package := image.inventory.distributions.get(owner)):
        return False
    extras = [
        letters(name_of(need))
        for need in requirements_of(package)
        if "extra" in str(need.marker) and name_of(need) not in image.inventory.distributions
    ]
    if absent and any(letters(absent[1]) in extra for extra in extras):
        return True
    return attempt.lacks_option and (bool(extras) or letters(name) != letters(owner))


@gathers(gather_claims)
def test_packages_provide_what_they_claim(against_base, image, base, expected):
    needed, claims = dependencies(image, expected.asked), claims_of(image, base)

    def faults_of(name, found):
        if found["empty"] and name not in needed:
            fix = "Keep its folder, give each package an __init__.py, or list them in the project."
            yield Fault(f"{name} {found['empty']}", name, fix=fix)
        for half in found["halves"]:
            if severity := severity_of(half, is_from_an_index=name in expected.from_an_index):
                text = f"{name} has no compiled part, and {half['file']} imports {half['module']}"
                is_warning = severity == "warning"
                yield Fault(text, name, half["module"], fix=BUILD_IT_WHOLE, is_warning=is_warning)
        for plug_in in found["plug_ins"]:
            text = f"{name} registers {plug_in}, and has no such module"
            yield Fault(text, name, is_warning=name in expected.from_an_index)
        if found["unbuilt"] and expected.cuda:
            text = f"{name} has {found['unbuilt']}, and its libraries have no GPU code"
            fix = "Its build saw no GPU. Build it in a `pip` step, which sets FORCE_CUDA."
            yield Fault(text, name, fix=fix, is_warning=name in expected.from_an_index)
        for header in found["headers"]:
            text = f"{name} compiles operators at first use, and some include {header}"
            fix = f"To use those, add {HEADER_PACKAGES[header]} with an `apt` step."
            yield Fault(text, header, name, fix=fix, is_warning=True)

    faults = {fault: fault for name, found in claims.items() for fault in faults_of(name, found)}
    fix = "Install a build of it that is whole."
    against_base(lambda examined: faults if examined is image else {}, fix, usual=True)


def severity_of(half, *, is_from_an_index):
    """The status for a missing compiled module, or None if it is harmless.

    A published wheel is as its authors meant it. A local build may have skipped a part.
    """
    guard, leaf = half["guard"], half["module"].rpartition(".")[2]
    if guard == "try":
        is_torchs_kind = half["is_inside"] and leaf in ("_C", "_ext")
        return "warning" if is_torchs_kind and not is_from_an_index else None
    if is_from_an_index:
        return None if guard or not half["is_inside"] else "warning"
    return "failed" if not guard or half["is_inside"] or half["is_namesake"] else None


@gathers(lambda image, base, expected: training_steps(image))
def test_libraries_train(against_base, image, record_property):
    def failures(examined):
        untried = untried_steps(examined)
        return {
            name: Fault(f"a step with {name} fails: {attempt.error}", name, examined.owners[name])
            for name, attempt in training_steps(examined).items()
            if attempt.error and name not in untried
        }

    if not training_steps(image):
        pytest.skip("the image has none of the libraries that it tries")
    fix = "Their requirements leave out what does not fit. Take releases of about the same date."
    against_base(failures, fix)
    if untried := untried_steps(image):
        pytest.skip(not_tried(untried))
    if hidden := ", ".join(gpu_only_modules(image)):
        text = f"{NOT_TRIED} with what needs a GPU's driver: the steps ran without {hidden}."
        record_property("not-tried", text)


def gpu_only_modules(image):
    """The modules of the GPU stack that cannot load without a driver."""
    names = image.survey.packages.keys() & protected_packages(image.inventory.distributions)
    modules = [module for name in names for module in image.survey.packages[name].modules]
    return needing_a_gpu(image.imports(modules))


def training_steps(image):
    """The outcome of a step with each library, as if the GPU-only modules were absent.

    peft imports Transformer Engine wherever it finds it, and transformers and trl import peft.
    """
    # A project may ship a stub under a library's name, to unpickle that library's checkpoints.
    owners = {name: image.owners.get(name, "/") for name in TRAINING_LIBRARIES}
    libraries = [
        n for n, owner in owners.items() if owner[0] != "/" and letters(n) in letters(owner)
    ]
    if not libraries:
        return {}
    outcomes = image.ask("training_steps", [json.dumps(gpu_only_modules(image)), *libraries])
    return {name: Attempt(**outcome) for name, outcome in outcomes.items()}


def untried_steps(image):
    """The libraries that want a GPU themselves, or cannot do without a module that does."""
    steps, hidden = training_steps(image), gpu_only_modules(image)
    lacking = [name for name, step in steps.items() if any(m in (step.error or "") for m in hidden)]
    return sorted({*needing_a_gpu(steps), *lacking})
