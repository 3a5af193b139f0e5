"""A proxy on loopback that gives the real registry the habits and faults of hosted ones."""

import http.client
import json
import ssl
import subprocess
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

from tests.support.packages import serving
from tests.support.programs import from_debian
from torchkiln.hashing import digest_of
from torchkiln.registry.store import OCI_INDEX

HANG_UP = object()
_PER_HOP = {"connection", "transfer-encoding", "date", "server"}


class Request(BaseHTTPRequestHandler):
    """`server.habit(request)` may answer with (status, headers, body), or with HANG_UP."""

    timeout = 60

    def handle_any(self):
        self.body = self._read_body()
        answer = self.server.habit(self) or self.forward()
        if answer is not HANG_UP:
            status, headers, body = answer
            with suppress(OSError):  # the client may have given up
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = handle_any

    def forward(self):
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _PER_HOP}
        headers["X-Forwarded-Proto"] = self.server.scheme
        upstream = http.client.HTTPConnection(self.server.registry, timeout=120)
        try:
            upstream.request(self.command, self.path, self.body, headers)
            answer = upstream.getresponse()
            kept = {k: v for k, v in answer.getheaders() if k.lower() not in _PER_HOP}
            return answer.status, kept, answer.read()
        finally:
            upstream.close()

    @property
    def written_tag(self):
        is_write = self.command == "PUT" and "/manifests/" in self.path
        return self.path.rpartition("/")[2] if is_write else None

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *arguments):
        pass


@contextmanager
def proxy_before(registry, habit=lambda request: None, tls=None):
    """Yield the server. Its `habit` can be changed, and `host` is what clients name."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Request)
    server.registry, server.habit, server.scheme = registry, habit, "https" if tls else "http"
    server.host = f"127.0.0.1:{server.server_port}"
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with serving(server):
        yield server


class ReferrersApi:
    """A habit: the API of distribution-spec 1.1, which no registry that the tests can start has."""

    def __init__(self, page_size=100):
        self.page_size, self.listed = page_size, {}

    def __call__(self, request):
        path, _, query = request.path.partition("?")
        repository, kind, version = ["", "", *path.rsplit("/", 2)][-3:]
        if kind == "referrers":
            return self._page(path, self.listed.get((repository, version), {}), parse_qs(query))
        if kind == "manifests" and request.command == "DELETE":
            for entries in (v for key, v in self.listed.items() if key[0] == repository):
                entries.pop(version, None)
        if request.written_tag and "subject" in (data := json.loads(request.body)):
            status, headers, body = request.forward()
            subject, digest = data["subject"]["digest"], digest_of(request.body)
            if status == 201:
                self.listed.setdefault((repository, subject), {})[digest] = {
                    "mediaType": data["mediaType"],
                    "digest": digest,
                    "size": len(request.body),
                    "artifactType": data.get("artifactType") or data["config"]["mediaType"],
                    "annotations": data.get("annotations", {}),
                }
            return status, headers | {"OCI-Subject": subject}, body
        return None

    def _page(self, path, entries, query):
        start = int(query.get("start", [0])[0])
        end, headers = start + self.page_size, {"Content-Type": OCI_INDEX}
        if end < len(entries):
            headers["Link"] = f'<{path}?start={end}>; rel="next"'
        page = list(entries.values())[start:end]
        index = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": page}
        return 200, headers, json.dumps(index).encode()


def immutable_tags():
    """A habit: a tag that exists cannot be written again."""

    def habit(request):
        tag = request.written_tag
        if not tag or tag.startswith("sha256:"):
            return None
        if request.path in written:
            return 412, {}, b"the tag is immutable"
        written.add(request.path)
        return None

    written = set()
    return habit


def private_ca(folder):
    """A CA's file, and a server's TLS context with a certificate from it for 127.0.0.1."""

    def issue(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        subject = f"/CN={name} {uuid.uuid4().hex}"  # OpenSSL looks a CA up by its name
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", subject]
        command = [from_debian("openssl"), "req", "-x509", *key, *files, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=60)

    issue("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    issue("server", "-CA", "ca.crt", "-CAkey", "ca.key", *leaf)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.crt", folder / "server.key")
    return folder / "ca.crt", context
