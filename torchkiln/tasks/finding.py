"""Tasks that find an image to pull, from the registry alone."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby

from torchkiln import terminal
from torchkiln.errors import Failed
from torchkiln.pipeline.finding import catalog_of, pick_for, pools_of, wish_of
from torchkiln.pipeline.run import Run
from torchkiln.publish.catalog import Entry
from torchkiln.publish.choosing import Choice, cautions
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import JSON, LEVEL

_IMAGE = (
    "[REGISTRY/]IMAGE[:VARIANT]. Repeatable. By default the workspace's images, "
    "or else all that the registry lists."
)
_KEY = "Count only the certificates that this public key signed."
_STACK = ("torch", "cuda", "python", "cudnn", "nccl", "least_driver", "architectures")


@kiln_task(
    image=_IMAGE,
    package="List only the releases with this package, such as 'urllib3<2'. Repeatable.",
    key=_KEY,
    json=JSON,
)
def catalog(
    run: Run,
    image: Sequence[str] = (),
    package: Sequence[str] = (),
    key: str | None = None,
    json: bool = False,
) -> None:
    """List the published releases with their levels, hardware and versions. Pulls no layer."""
    everything = catalog_of(run, package, key)
    shown = [entry for entry in everything if entry.packages or not package]
    if json:
        terminal.show_json(list(map(_as_data, shown)))
    else:
        for repository, entries in groupby(shown, lambda entry: entry.repository):
            last = "Packages" if package else "Versions"
            header = ["Release", "Alias", "State", "Level", "Hardware", last]
            terminal.show_table(repository, header, map(_row, entries))
    if not everything:
        terminal.say("There are no releases. TORCHKILN_REGISTRY or --image says where to look.")
    elif package:
        terminal.say(f"Found in {len(shown)} of {len(everything)} releases.")
        if unknown := [_name(entry) for entry in everything if entry.packages is None]:
            terminal.warn(f"No valid package list, so not searched: {', '.join(unknown)}")


@kiln_task(
    image=_IMAGE,
    gpu="The card, such as H100; `none` for a machine without one. By default this machine's.",
    driver="Its driver, such as 535.104. By default this machine's.",
    capability="The compute capability of a card that torchkiln does not know, such as 9.0.",
    pool="Take the card and the driver from this pool of the `fleet` setting.",
    platform="linux/amd64 or linux/arm64. By default this machine's, or arm64 for a Grace card.",
    level=LEVEL,
    native="Accept nothing that runs only through compatibility or PTX.",
    key=_KEY,
    json=JSON,
)
def pick(
    run: Run,
    image: Sequence[str] = (),
    gpu: str = "",
    driver: str = "",
    capability: str = "",
    pool: str = "",
    platform: str = "",
    level: str = "cpu",
    native: bool = False,
    key: str | None = None,
    json: bool = False,
) -> None:
    """Print the newest certified digest that will run on a card and driver, or why none does."""
    wish = wish_of(run, pools_of(run, pool, gpu, driver, capability), platform, level, native)
    choice = pick_for(run, wish, key)
    entry = choice.entry
    notes = cautions(entry, wish) if entry else []
    if json:
        passed_over = [{"release": _name(e), "reason": why} for e, why in choice.passed_over]
        chosen = _as_data(entry) if entry else {"reference": None}
        terminal.show_json(chosen | {"cautions": notes, "passed_over": passed_over})
    if not entry:
        detail = "\n".join(_reasons(choice)) or "There are no releases."
        raise Failed(f"No certified release will run on {wish}.", detail=detail)
    for line in _reasons(choice):
        terminal.say(f"Not {line}", "dim")
    terminal.say(f"For {wish}: {_name(entry)}, certified at `{entry.level}`.")
    terminal.say(f"It has {_listed(_stack(entry))}.")
    for note in notes:
        terminal.warn(note)
    if not json:
        terminal.show(_as_data(entry)["reference"])


def _name(entry: Entry) -> str:
    return f"{entry.repository}:{entry.tag}"


def _as_data(entry: Entry) -> dict[str, object]:
    return {"reference": entry.digest and f"{entry.repository}@{entry.digest}", **asdict(entry)}


def _row(entry: Entry) -> list[str]:
    waived = f", waiving {', '.join(entry.waived)}" if entry.waived else ""
    return [
        entry.tag,
        " ".join(entry.aliases),
        f"{entry.state}: {entry.reason}" if entry.reason else entry.state + waived,
        entry.level or "",
        "\n".join(entry.hardware),
        _listed(entry.packages or _stack(entry)),
    ]


def _stack(entry: Entry) -> dict[str, str]:
    return {n.replace("_", " "): entry.versions[n] for n in _STACK if n in entry.versions}


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _reasons(choice: Choice) -> list[str]:
    """A run of one variant's releases with the same reason takes one line."""
    lines = []
    for (_, _, reason), group in groupby(
        choice.passed_over, lambda pair: (pair[0].repository, pair[0].variant, pair[1])
    ):
        (newest, _), *older = group
        lines.append(f"{_name(newest)}{f' and {len(older)} older' if older else ''}: {reason}")
    return lines
