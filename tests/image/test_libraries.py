"""Compiled code finds its libraries and its symbols, and there is no doubt which library wins."""

import re

from torchkiln.certify.faults import Fault
from torchkiln.checks.gathering import gather_libraries, gathers

ABSENT = re.compile(r"([^\s:]+): cannot open shared object file")
# CUDA's toolkit and what torch stands on. Add-ons, such as cuTENSOR and TensorRT, are optional.
OF_THE_GPU_STACK = re.compile(
    r"lib(cudart|cublas|cudnn|cufft|cufile|cupti|curand|cusolver|cusparse\b|nccl|npp|nvJitLink"
    r"|nvjpeg|nvrtc|nvToolsExt|torch|c10|python)"
)


@gathers(lambda image, base, expected: image.loads)
def test_compiled_code_loads(against_base, image, base, expected):
    def is_optional(file):
        """Whether a file is a back end for an absent library, in a package that otherwise loads."""
        attempt = image.loads[file]
        if not (absent := ABSENT.search(attempt.error)):
            return False
        works = [f for f, a in image.loads.items() if a.package == attempt.package and not a.error]
        if is_another_version(absent[1], image) or OF_THE_GPU_STACK.match(absent[1]):
            # Then only as one of several builds, such as one per CUDA.
            works = [other for other in works if without_digits(other) == without_digits(file)]
            works += [] if expected.cuda else builds_beside(file, image.loads)
        return works and not (base and file in base.loads and not base.loads[file].error)

    def unloadable(examined):
        return {
            file: Fault(
                f"{file} does not load: {attempt.error.replace(f'{file}: ', '')}",
                file,
                *owners_of(examined, file),
            )
            for file, attempt in examined.loads.items()
            if attempt.error and not (examined is image and is_optional(file))
        }

    fix = "Build it from source against this base, or add the library with an `apt` step."
    against_base(unloadable, fix)


def is_another_version(library, image):
    """Whether it is another version of an NVIDIA library that the image has."""
    stem = f"{library.partition('.so')[0]}.so."
    names = [*image.libraries.found, *(file.rpartition("/")[2] for file in image.loads)]
    return stem.startswith(("libcu", "libnv")) and any(name.startswith(stem) for name in names)


def owners_of(image, file):
    """The module whose folder holds a file, and its package."""
    path = file.rpartition("-packages/")[2].replace("/", ".")
    module = next((each for each in image.owners if path.startswith(f"{each}.")), None)
    return module, image.owners.get(module)


def without_digits(file):
    return re.sub(r"\d+", "", file)


def builds_beside(file, files):
    return [
        other for other in files if other != file and without_digits(other) == without_digits(file)
    ]


@gathers(gather_libraries)
def test_libraries_resolve(against_base, image, base):
    def unresolved(examined):
        found = examined.libraries
        # A wrapper script may add the folder, unless the program is on PATH or worked before.
        return {
            f"{file} {name}": Fault(
                f"{file} needs {name}: cannot open shared object file", file, name
            )
            for file, names in found.lacks.items()
            for name in names
            if name not in found.elsewhere
            or file in found.programs
            or (base and name not in base.libraries.lacks.get(file, [name]))
        }

    gone = lost_libraries(image, base) if base else []
    fix = "Look for the step that removed it, or that changed LD_LIBRARY_PATH or ld.so.conf."
    lost = [Fault(name, name) for name in gone]
    against_base.report(lost, fix, "The base's {} can no longer be found")
    against_base(unresolved, fix)


def lost_libraries(image, base):
    """The base's libraries that are gone, by the names that programs ask for.

    An upgrade renames the file behind such a name.
    """
    names = [
        n
        for n, (file, _) in base.libraries.found.items()
        if ".so." in n and "-packages/" not in file
    ]
    gone = [name for name in names if name not in image.libraries.found]
    return [name for name in gone if not any(name.startswith(f"{short}.") for short in names)]


@gathers(gather_libraries)
def test_libraries_are_unambiguous(against_base):
    def rivals(image):
        return {
            f"{name} {other}": Fault(
                f"{name} is both {first} and {other}",
                *(name, first, other, *owners_of(image, first), *owners_of(image, other)),
            )
            for name, (first, *others) in image.libraries.twins.items()
            for other in others
            # The loader's path has an order. A package's own copy wins if it is imported first.
            if "-packages/" in other or not version_of(first) > version_of(other) > []
        }

    fix = "A process takes whichever it meets first. Keep one, or the newer first."
    against_base(rivals, fix, usual=True)


def version_of(file):
    return [int(number) for number in re.findall(r"\d+", file.rpartition(".so")[2])]
