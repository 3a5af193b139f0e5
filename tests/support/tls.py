"""A certificate authority for servers on loopback."""

import ssl
import subprocess
import uuid

from tests.support.programs import from_debian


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
