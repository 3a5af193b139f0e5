"""Streams a user's files, once, into a store of tokens: plan, write the shards, add them up."""

import json
import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ....errors import BadInput
from ....files import checksum, write_atomically
from ....machine import cores
from ....ranks.world import World
from .. import checksums
from ..config import READING, SHAPING, Config
from ..record import Files
from . import store
from .arrow import declared_labels
from .files import kind_of
from .formats import documents_of
from .labels import Labels, refuse_other_tasks
from .pieces import Place
from .rows import Row, label_of
from .shards import Shard, divide
from .store import PLAN
from .tokenise import frame_of
from .workers import ShardWriter

SECONDS_BETWEEN_LINES = 10
_ALONE = World(torch.device("cpu"))


def describe(files: Sequence[str]) -> Files:
    paths = list(map(Path, files))
    with ThreadPoolExecutor(cores()) as pool:
        return [
            {"path": str(path), "bytes": path.stat().st_size, "sha256": digest}
            for path, digest in zip(paths, pool.map(checksum, paths), strict=True)
        ]


def source_of(config: Config, tokenizer: Any) -> dict[str, Any]:
    """All that decides which tokens the files become, as JSON has it."""
    source = {name: getattr(config, name) for name in (*READING, *SHAPING)} | {
        "vocabulary": checksums.of_text(ascii(sorted(tokenizer.get_vocab().items()))),
        "frame": frame_of(tokenizer, config),
        "template": checksums.of_text(tokenizer.chat_template) if config.task == "sft" else None,
    }
    return dict(json.loads(json.dumps(source)))


def prepare(
    folder: Path, files: Files, config: Config, tokenizer: Any, world: World = _ALONE
) -> store.TokenStore:
    """Into a run's own folder, whose contents are replaced if they were made of anything else."""
    source = source_of(config, tokenizer) | {"checksums": [file["sha256"] for file in files]}

    def begin() -> list[Shard] | None:
        about = store.read_about(folder)
        made_of = (about or store.read_about(folder, PLAN) or {}).get("source")
        # Version 1 knew fewer options, and served only runs that leave the others alone.
        is_old = about and about["version"] == 1 and config.rules == 1
        if not made_of or any(made_of.get(k, v if is_old else ()) != v for k, v in source.items()):
            shutil.rmtree(folder, ignore_errors=True)
        elif about:
            return None
        return plan(folder, files, source, config)

    if shards := world.on_first_rank(begin):
        work, processes = ShardWriter(folder, shards, config, tokenizer, False), _own_cores(world)
        world.on_every_rank(lambda: write_shards(work, world.rank, world.size, processes))
        world.on_first_rank(lambda: finish(folder, config))
    return world.on_first_rank(lambda: open_store(folder, config))


def plan(folder: Path, files: Files, source: dict[str, Any], config: Config) -> list[Shard]:
    shards = divide([file["path"] for file in files], config)
    folder.mkdir(parents=True, exist_ok=True)
    first = files[0]["path"]
    is_arrow = kind_of(Path(first), config) in ("parquet", "arrow")
    declared = declared_labels(first, config) if is_arrow else []
    documents = {documents_of(Path(file["path"]), config) for file in files}
    about = {"source": source, "files": files, "count": len(shards)}
    about |= {"declared": [label_of(name, first) for name in declared]}
    about |= {"documents": sorted(filter(None, documents))}
    write_atomically(folder / PLAN, json.dumps(store.FORMAT | about))
    return shards


def write_shards(work: ShardWriter, part: int, parts: int, processes: int) -> None:
    """Those of one part that are not there yet."""
    own = range(part, len(work.shards), parts)
    missing = [number for number in own if not store.shard_folder(work.folder, number).exists()]
    total, left = (sum(work.shards[n].bytes for n in numbers) for numbers in (own, missing))
    if part == 0 and len(missing) < len(own):
        print(f"{len(own) - len(missing):,} of {len(own):,} shards are done", file=sys.stderr)
    began = next_line = time.monotonic()
    with closing(work.write_all(missing, processes)) as written:
        done = 0
        for number in written:
            done += work.shards[number].bytes
            if (now := time.monotonic()) > next_line + SECONDS_BETWEEN_LINES:
                next_line, name = now, f"part {part + 1} of {parts}" if parts > 1 else "tokenising"
                meter = tqdm.format_meter(
                    *(total - left + done, total, now - began, 0, name),
                    unit="B",
                    unit_scale=True,
                    initial=total - left,
                )
                print(meter, file=sys.stderr, flush=True)


def finish(folder: Path, config: Config) -> int:
    """Returns the number of shards that are missing. With none, the store can then be opened."""
    about = json.loads((folder / PLAN).read_bytes())
    folders = [store.shard_folder(folder, number) for number in range(about["count"])]
    if missing := sum(not one.exists() for one in folders):
        return missing
    labels, counts, sizes, digests = Labels(), Counter[str](), [], dict[str, str]()
    for shard in (json.loads((one / store.ABOUT).read_bytes()) for one in folders):
        counts.update(shard["counts"])
        sizes.append(shard["size"])
        digests |= shard["checksums"]
        for spelling, (_, rows, place) in shard["labels"].items():
            for _ in range(min(2, rows)):
                labels.number(Row(Place(*place), "", spelling))
    if config.rules > 1 and not (config.plain_labels or about["declared"]):
        refuse_other_tasks(labels)
    labels.warn_of_rare_labels()
    files = [{"sha256": digests.get(file["path"])} | file for file in about["files"]]
    about |= {"files": files, "shards": sizes, "counts": counts}
    about |= {"labels": labels.names, "places": labels.places}
    write_atomically(folder / store.ABOUT, json.dumps(about))
    for unfinished in folder.glob("shards/.*"):  # Left by processes that were killed.
        shutil.rmtree(unfinished, ignore_errors=True)
    return 0


def open_store(folder: Path, config: Config) -> store.TokenStore:
    opened = store.TokenStore(folder, (config.sequence_length or 0) * config.is_one_stream)
    if len(opened) == 0:
        path, counts = opened.about["files"][0]["path"], Counter(opened.about["counts"])
        if counts["too_long"]:
            raise BadInput(f"{path}: no answer begins within a row. Raise --sequence-length.")
        if counts["no_answer"]:
            raise BadInput(f"{path}: no conversation has a turn by the assistant. Add answers.")
        raise BadInput(f"{path}:1: the text yields too few tokens to train on. Add more.")
    return opened


def _own_cores(world: World) -> int:
    return max(1, cores() // (world.size // world.nodes))
