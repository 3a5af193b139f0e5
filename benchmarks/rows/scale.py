"""Tasks on ten times as many images, files, packages or releases."""

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure, Target, interleaved
from benchmarks.lab import Lab, Observed
from tests.support.advisories import advisory, affects, listing, path_with_scanner, write_database
from tests.support.packages import commit, serve_index, write_files
from tests.support.proxy import proxy_before
from tests.support.shelf import shelve
from torchkiln.errors import Failed

IMAGES = (20, 200)
FILES = (1000, 10_000)
ADDED = (30, 300)
RELEASES = (50, 500)
PRUNED = (30, 300)
DELAY_SECONDS = 0.05
_FAR_RELEASES = f"releases, {DELAY_SECONDS * 1000:.0f} ms away"
_KEPT = 5
PACKAGES = {f"package-{number}": "1.0.0" for number in range(300)}  # about as many as NGC's


def images(lab: Lab, repeats: int) -> list[Figure]:
    roots = {count: _workspace_of(lab, count) for count in IMAGES}

    def status(count: int) -> Observed:
        observed = lab.invoke(roots[count], "status", "--json")
        locked = {row["image"] for row in json.loads(observed.output) if row["lock"] == "current"}
        require_count(len(locked), count, "locked images")
        return observed

    def render(count: int) -> Observed:
        observed = lab.invoke(roots[count], "render")
        require_count(len(list(roots[count].glob("build/*/cpu/Dockerfile"))), count, "Dockerfiles")
        return observed

    def task(*words: str) -> Callable[[int], Observed]:
        return lambda count: lab.invoke(roots[count], *words)

    works = {"`status`": status, "`render`": render, "`matrix`": task("matrix", "--skip-unlocked")}
    return _growth(works | {"`review`": task("review", "--since=HEAD")}, "images", IMAGES, repeats)


def files(lab: Lab, repeats: int) -> list[Figure]:
    roots, name = {count: lab.workspace(f"files-{count}") for count in FILES}, lab.name("files")
    for count, root in roots.items():
        sources = {f"src/{n // 20}/{n}.py": f"value = {n}\n" * 1000 for n in range(count)}
        spec = "base: cpu\ncertify: cpu\nsteps:\n  - copy: {from: src, to: /app/}\n"
        write_files(root / "images" / name, sources | {"image.yaml": spec})
        lab.build(root, "build")

    def edit(count: int) -> Observed:
        (roots[count] / "images" / name / "src/edited.py").write_text(f"# {uuid.uuid4()}")
        return lab.build(roots[count], "build")

    works = {"`build` after an edit": edit, "`build` again": lambda n: lab.build(roots[n], "build")}
    return _growth(works, "copied files", FILES, repeats)


def packages(lab: Lab, repeats: int) -> list[Figure]:
    roots, name = {n: lab.workspace(f"packages-{n}") for n in ADDED}, lab.name("packages")
    with serve_index(lab.folder / "index") as index:

        def lock(count: int) -> Observed:
            """Lock packages that no cache has. Each needs the one with half its number."""
            names = [f"p{uuid.uuid4().hex}" for _ in range(count)]
            for number, each in enumerate(names):
                index.wheel(each, "1.0", [names[number // 2]] if number else [])
            step = {"pip": [f"--index-url {index.url}", *names]}
            spec = json.dumps({"base": "cpu", "certify": "cpu", "steps": [step]})
            write_files(roots[count] / "images" / name, {"image.yaml": spec})
            return lab.build(roots[count], "lock")

        def build(count: int) -> Observed:
            lock(count)
            return lab.build(roots[count], "build")

        return _growth({"`lock`": lock, "`build`": build}, "new packages", ADDED, repeats)


def history(lab: Lab, repeats: int) -> list[Figure]:
    root, reasons = lab.workspace("history"), itertools.count()
    _shelve_histories(lab, "history")
    write_database(root / "osv", advisory("FIXED", affects("package-0", "0.9")))
    with _far_away(lab) as registry:
        env = lab.docker_env | {"TORCHKILN_REGISTRY": registry, "PATH": path_with_scanner()}

        def task(line: str) -> Callable[[int], Observed]:
            def measure(count: int) -> Observed:
                words = line.format(image=lab.name(f"history-{count}"), serial=next(reasons))
                return lab.invoke(root, *words.split(), env=env)

            return measure

        def push(count: int) -> Observed:
            spec = f"base: cpu\ncertify: cpu\nvariants: [cpu]\nsteps: [run: touch /{uuid.uuid4()}]"
            write_files(root / "images" / lab.name(f"history-{count}"), {"image.yaml": spec})
            task("build test stage --image={image}")(count)  # The layers are not timed.
            observed = task("push --json --image={image}")(count)
            require_count(len(json.loads(observed.output)), 1, "new releases")
            return observed

        def audit(count: int) -> Observed:
            observed = task("audit --json --database=osv --image={image}")(count)
            clean = [each for each in json.loads(observed.output) if each["verdict"] == "clean"]
            require_count(len(clean), count, "clean releases")
            return observed

        works = {
            "`verify`": task("verify {image}:cpu"),
            "`show`": task("show {image}:cpu"),
            "`report`": task("report --ref={image}:cpu"),
            "`mirror --current`": task("mirror --current --image={image} --to=./copy-{serial}"),
            "`audit`": audit,
            "`prune --dry-run`": task("prune --dry-run --keep=5 --image={image}"),
            "`push`": push,
            "`rollback`": task("rollback --image={image}:cpu --reason={serial}"),
            "`revoke`": task("revoke {image}:cpu --reason={serial}"),
        }
        return _growth(works, _FAR_RELEASES, RELEASES, repeats)


def mirror(lab: Lab, repeats: int) -> list[Figure]:
    root, serials = lab.workspace("mirror"), itertools.count()
    _shelve_histories(lab, "mirror")
    with _far_away(lab) as registry:

        def copy(place: str, count: int) -> Observed:
            flags = [f"--from={registry}", f"--to={place}/copy-{next(serials)}", "--json"]
            observed = lab.invoke(root, "mirror", f"--image={lab.name(f'mirror-{count}')}", *flags)
            require_count(len(json.loads(observed.output)[0]["releases"]), count, "releases")
            return observed

        works = {
            "`mirror` to a folder": partial(copy, "."),
            "`mirror` to a registry": partial(copy, registry),
        }
        return _growth(works, _FAR_RELEASES, RELEASES, repeats)


def prune(lab: Lab, repeats: int) -> list[Figure]:
    root, serials = lab.workspace("prune"), itertools.count()

    def measure(count: int) -> Observed:
        repository = lab.repository(f"prune-{next(serials)}")
        for days in range(count):
            shelve(repository, "cpu", date(2025, 1, 1) + timedelta(days), python=PACKAGES)
        flags = [f"--keep={_KEPT}", "--yes", "--json", f"--image={repository.reference}"]
        observed = lab.invoke(root, "prune", *flags)
        require_count(len(json.loads(observed.output)["items"]), count - _KEPT, "old releases")
        return observed

    return _growth({f"`prune --keep {_KEPT}`": measure}, "releases", PRUNED, repeats)


def _shelve_histories(lab: Lab, name: str) -> None:
    for count in RELEASES:
        repository = lab.repository(lab.name(f"{name}-{count}"))
        for days in range(count):
            day = date(2025, 1, 1) + timedelta(days)
            shelve(repository, "cpu", day, packages=listing(PACKAGES), env={"DAY": day})


@contextmanager
def _far_away(lab: Lab) -> Iterator[str]:
    """The lab's registry and prefix, behind a proxy that delays each request."""
    host, prefix = lab.registry.split("/")
    with proxy_before(host, lambda request: time.sleep(DELAY_SECONDS)) as proxy:
        yield f"{proxy.host}/{prefix}"


def _workspace_of(lab: Lab, count: int) -> Path:
    """A workspace of pytorch and copies of nlp, whose `cpu` and `cuda` variants are locked."""
    root = lab.workspace(f"images-{count}")
    for number in range(count):
        shipped = "nlp" if number else "pytorch"
        lab.copy_image(shipped, root, lab.name(str(number)), parent=lab.name("0"))
    commit(root, {})
    return root


def _growth(
    works: Mapping[str, Callable[[int], Observed]], noun: str, sizes: tuple[int, int], repeats: int
) -> list[Figure]:
    (few, many), figures, peaks = sizes, [], []
    for work, measure in works.items():
        sides = (partial(_on, measure, count) for count in (many, few))
        large, small = interleaved(repeats, *sides)
        ours, baseline = ([each.seconds for each in side] for side in (large, small))
        linear = Target("grows by", many / few)
        figures.append(Figure(f"{work} on {many} {noun}", "s", ours, linear, f"on {few}", baseline))
        peaks += [each.peak_mb for each in large]
    return [
        *figures,
        Figure("Their peak memory", "MB", [max(peaks)], Target("under", 200)),
    ]


def _on(measure: Callable[[int], Observed], count: int, repeat: int) -> Observed:
    return measure(count)


def require_count(found: int, expected: int, what: str) -> None:
    if found != expected:
        raise Failed(f"The task found {found} {what} of {expected}, so its time means nothing.")
