"""The `review` task: finds the variants that a change touches, and lists its package changes."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln import terminal
from torchkiln.errors import BadInput, Failed
from torchkiln.formats.lock import Lock
from torchkiln.git import ask_git
from torchkiln.lock.lockfile import lock_name
from torchkiln.pipeline.build import write_dockerfile
from torchkiln.pipeline.lock import Locker, ensure_locks
from torchkiln.releases.diff import Pairs, Snapshot, changed_packages, paired
from torchkiln.report.rendering import review_as_markdown
from torchkiln.run.layer_cache import fetch_base
from torchkiln.run.run import Run
from torchkiln.run.stored_locks import current_locks, plan_of
from torchkiln.spec.builtin_bases import CPU
from torchkiln.spec.settings import FILE_NAMES
from torchkiln.spec.variant import Variant
from torchkiln.tasks.chain import kiln_task


@dataclass(frozen=True)
class Review:
    name: str
    facts: Pairs
    packages: Pairs
    is_new: bool = False
    is_locked: bool = True


@kiln_task(
    since="The commit or branch that the changes are meant for.",
    summary="Also append the result to this file, such as $GITHUB_STEP_SUMMARY.",
    small="Renew only the locks on this machine's `cpu` base, as on a runner with a small disk.",
)
def review(run: Run, since: str = "origin/main", summary: str = "", small: bool = False) -> None:

    text = review_as_markdown(_review_changes(run, since, small), run.failures)
    terminal.show(text)
    if summary:
        with Path(summary).open("a") as file:
            file.write(text)


def _review_changes(run: Run, since: str, small: bool) -> list[Review]:
    """Lock, render and compare each variant that has changed since a commit.

    A lock that had to be renewed is a failure too, since `build --locked` would refuse it.
    """
    services, root = run.services, run.services.root
    if not (start := ask_git(root, "merge-base", "--end-of-options", since, "HEAD").strip()):
        fix = "Name a commit with --since. In CI, check out with `fetch-depth: 0`."
        raise BadInput(f"git finds no history in common with {since}.", fix)
    reviews = []
    listings = (
        ("diff", "--name-only", "--relative", start),
        ("ls-files", "-o", "--exclude-standard"),
    )
    names = (name for words in listings for name in ask_git(root, *words, "-z").split("\0"))
    files = {root / name for name in names if name}
    changed = files.union(*(file.parents for file in files))

    def review(variant: Variant) -> None:
        locks, had_lock = current_locks(services, variant), variant.lock_file.exists()
        was_current = len(locks) == len(variant.lineage)
        if not (_is_touched(variant, changed) or (had_lock and not was_current)):
            return
        is_light = variant.builtin_base == CPU and not variant.platform
        if not was_current and (is_light or not small):
            locks = ensure_locks(Locker(services, fetch_base, is_frozen=False), variant)
        write_dockerfile(services, plan_of(variant, locks))
        is_locked = len(locks) == len(variant.lineage)
        reviews.append(
            _compare(variant, _lock_at(start, variant), locks[-1])
            if is_locked
            else Review(str(variant), {}, {}, is_locked=False)
        )
        if not was_current and (had_lock or is_locked):
            stale.append(variant)

    stale: list[Variant] = []
    run.each(run.named_or_all(), review)
    for variant in stale:  # only now, so that its children are reviewed too
        with run.recording_failure(str(variant)):
            fix = f"Run `torchkiln lock --image {variant}`, and commit the lock."
            raise Failed(f"{lock_name(variant)} is missing or out of date.", fix)
    return reviews


def _is_touched(variant: Variant, changed: set[Path]) -> bool:
    """Whether an input of the variant is among these files and folders."""
    step_files = [
        top for each in variant.lineage for step in each.steps for top in step.workspace_files()
    ]
    settings = [variant.where.root / name for name in FILE_NAMES]
    inputs = [*(each.folder for each in variant.lineage), *step_files, *settings]
    return not changed.isdisjoint(inputs)


def _compare(variant: Variant, old: Lock | None, new: Lock) -> Review:
    """Compare a variant's new lock with its old one, or with its base if the variant is new."""
    after = Snapshot.of_lock(new)
    before = Snapshot.of_lock(old) if old else Snapshot(after.facts, new.base.packages)
    facts = {
        name: pair for name, pair in paired(before.facts, after.facts).items() if pair[0] != pair[1]
    }
    return Review(str(variant), facts, changed_packages(before, after), is_new=not old)


def _lock_at(commit: str, variant: Variant) -> Lock | None:
    shown = ask_git(variant.where.root, "show", f"{commit}:./{lock_name(variant)}")
    return Lock.parse(shown, f"{lock_name(variant)} at {commit[:12]}") if shown else None
