"""The search for secrets inside archives."""

import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile

import pytest

from torchkiln.certify.image import secret_files
from torchkiln.certify.image.secret_files import FileSearch

ENV = {"app/.env": b"DB_PASSWORD=hunter2"}
FOUND = "app/.env holds a secret in DB_PASSWORD"
KEY = b"-----BEGIN " + b"PRIVATE KEY-----\n" + b"MIIEvQIBADANBgkqhkiG9w0B" * 3
NOISE = random.Random(0).randbytes(9 << 20)  # more than one block


def tar(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def encrypted(files):
    packed = bytearray(zipped(files))
    packed[packed.index(b"PK\1\2") + 8] |= 1
    return bytes(packed)


def nested(depth):
    return tar({"in": nested(depth - 1)}) if depth > 1 else tar(ENV)


def searched(name, content, **sought):
    search = FileSearch(sought)
    search.run(f"/opt/{name}", io.BytesIO(content))
    return search


ARCHIVES = {
    "a.tar": (lambda: tar({"weights": NOISE} | ENV), FOUND),
    "joined.tar": (lambda: tar({"a": b"a"}) + tar(ENV), FOUND),
    "a.tgz": (lambda: gzip.compress(tar({"weights": NOISE} | ENV), 1), FOUND),
    "a.tar.bz2": (lambda: bz2.compress(tar(ENV)), FOUND),
    "a.tar.xz": (lambda: lzma.compress(tar(ENV)), FOUND),
    "no-suffix": (lambda: zipped({"weights": NOISE} | ENV), FOUND),
    "app-1.0-py3-none-any.whl": (lambda: zipped(ENV), FOUND),
    "demo-1.0-py3-none-any.whl": (lambda: zipped({"demo/k": KEY}), "demo/k holds a private key"),
    "backup.tar": (lambda: tar({"tests/k": KEY}), "tests/k holds a private key"),
    "a.zip": (lambda: zipped({"b.tgz": gzip.compress(tar(ENV))}), f"b.tgz!/{FOUND}"),
    "deep.tar": (lambda: nested(4), f"in!/in!/in!/{FOUND}"),
    ".env.gz": (lambda: gzip.compress(ENV["app/.env"]), FOUND.removeprefix("app/")),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_secret_in_an_archive_is_named_with_its_place(name):
    content, finding = ARCHIVES[name]
    search = searched(name, content())
    assert (search.secrets, search.unread) == ({f"/opt/{name}!/{finding}"}, {})


def test_a_known_value_is_found_in_a_binary_member():
    content = gzip.compress(tar({"a.bin": b"\0" + NOISE + b"the value"}), 1)
    assert searched("a.tgz", content, it=b"the value").secrets == {"/opt/a.tgz!/a.bin holds it"}


HARMLESS = {
    "web-6.1-py3-none-any.whl": zipped({"web/test/server.key": KEY, "web/a.zst": b"(\xb5/\xfd"}),
    "web-6.1.tar.gz": gzip.compress(tar({"web-6.1/tests/server.key": KEY})),
    "a.tar": tar({"app/.env.example": ENV["app/.env"], "empty": b""}),
    "model.pt": zipped({"model/data.pkl": b"\x80\2"})[:-9],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_healthy_archive_raises_no_alarm(name):
    search = searched(name, HARMLESS[name])
    assert (search.secrets, search.unread) == (set(), {})


UNREAD = {
    "unpacks to more than": lambda: gzip.compress(tar({"zeros": bytes(2 << 20)} | ENV)),
    "unpacks to more": lambda: zipped({"text": b"a" * (2 << 20)} | ENV),
    "is larger than": lambda: zipped({"weights": NOISE} | ENV),
    "holds more than 9 files": lambda: tar(dict.fromkeys("0123456789", b"") | ENV),
    "lies within 4 other archives": lambda: nested(5),
    "is damaged": lambda: gzip.compress(tar(ENV))[:-30],
    "is damaged, encrypted": lambda: encrypted(ENV),
    "is packed with zstd": lambda: b"(\xb5/\xfd\0",
}


@pytest.mark.parametrize("reason", UNREAD)
def test_an_archive_that_is_not_searched_to_its_end_is_named(reason, monkeypatch):
    monkeypatch.setattr(secret_files, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(secret_files, "MAX_FILES", 9)
    [(path, why)] = searched("a", UNREAD[reason]()).unread.items()
    assert path.startswith("/opt/a")
    assert why.startswith(reason)
