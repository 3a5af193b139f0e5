"""The files that steps added can serve what they are for."""

import re

from torchkiln.certify.faults import Fault

WHOLE = "Fetch it with a `download` step, which checks its SHA-256."
FAULTS = {
    "pointer": ("is a git-lfs pointer", "Run `git lfs pull` before the build, or leave it out."),
    "page": ("is a web page, as a failed download leaves", WHOLE),
    "cut": ("is cut short", WHOLE),
    "dangling": ("links to a file that is not in the image", "Copy the file itself."),
    "marker": (
        "is left from an earlier start, so NGC's hook skips forward compatibility",
        "Remove it in the step that made it.",
    ),
    "unreadable": ("is not readable by other users", "If jobs need it, `chmod -R a+rX` it."),
}
# Tests keep broken files on purpose, and no job reads a project's pictures.
NO_JOB_READS = re.compile(
    r"(?i)/(tests?|test_?data|fixtures|docs?|examples?|\.git)(/|$)|\.(png|jpe?g|gif|svg|pdf|ipynb)$"
)


def test_files_are_usable(against_base):
    def faults(image):
        return {
            file: Fault(
                f"{file} {FAULTS[kind][0]}",
                file,
                fix=FAULTS[kind][1],
                is_warning=kind == "unreadable",
            )
            for file, kind in image.ask("contents").items()
            if not NO_JOB_READS.search(file)
        }

    against_base(faults, "")
