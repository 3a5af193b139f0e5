"""Copies a `copy` or `download` step's files into the image. Argument: the step's folder.

COPY would give the folders above them the time of the build.
"""

from __future__ import annotations

import json
import os
import shutil
import stat
import sys
from pathlib import Path


def place(source: Path, target: Path, mode: str | None) -> None:
    """Without `mode`, it is what git would record, so the host's umask does not show."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir(exist_ok=True)
        for child in sorted(source.iterdir()):
            place(child, target / child.name, mode)
        return
    target.unlink(missing_ok=True)
    shutil.copyfile(source, target, follow_symlinks=False)
    if not source.is_symlink():
        usual = 0o755 if source.stat().st_mode & stat.S_IXUSR else 0o644
        target.chmod(int(mode, 8) if mode else usual)


def main(folder: Path) -> None:
    plan = json.loads((folder / "plan.json").read_text())
    source, target = folder / "files", Path(plan["to"])
    if name := plan["file"]:
        source /= name
        if plan["to"].endswith("/") or target.is_dir():
            target /= name
    os.umask(0o022)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        place(source, target.resolve(), plan["mode"])
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        sys.exit(f"A file and a folder would both be {error.filename}. Give another `to`.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
