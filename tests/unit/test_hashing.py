"""A file is read once in a run, and again after any change."""

import hashlib
import os
import time
from unittest.mock import patch

import pytest

from torchkiln import hashing


@pytest.mark.parametrize(("settled_seconds", "reads"), [(-1, 1), (3600, 2)])
def test_only_a_file_that_has_been_still_is_read_once(tmp_path, settled_seconds, reads):
    (file := tmp_path / "model").write_text("weights")

    with (
        patch.object(hashing, "SETTLED_SECONDS", settled_seconds),
        patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as read,
    ):
        hashes = {hashing.hash_file(file), hashing.hash_file(file)}

    assert (hashes, read.call_count) == ({hashlib.sha256(b"weights").hexdigest()}, reads)


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "SETTLED_SECONDS", -1)
    (file := tmp_path / "model").write_text("old")
    before = file.stat()
    hashing.hash_file(file)

    time.sleep(0.05)  # past a tick of the file system's clock
    file.write_text("new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert hashing.hash_file(file) == hashlib.sha256(b"new").hexdigest()
