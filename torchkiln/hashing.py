"""SHA-256 of bytes, of files and of JSON-like data."""

import hashlib
import json
import os
import time
from pathlib import Path

# A file's times are coarse, so only one that has been still this long is known by them.
SETTLED_SECONDS = 3
_known: dict[tuple[int, ...], str] = {}


def canonical_json(data: object) -> bytes:
    return json.dumps(data, sort_keys=True, separators=(",", ":")).encode()


def hash_data(data: object) -> str:
    return hashlib.sha256(canonical_json(data)).hexdigest()


def hash_file(path: Path) -> str:
    """A file's hash. A run reads an unchanged file once, since it may be a model of many GB."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        # Unlike the time of modification, that of the last change cannot be put back.
        key = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if key in _known:
            return _known[key]
        is_settled = stat.st_ino and time.time() - stat.st_ctime > SETTLED_SECONDS
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        _known[key] = digest
    return digest


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def hex_of(digest: str) -> str:
    return digest.rpartition(":")[2]
