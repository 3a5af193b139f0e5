"""The Jinja environment for Dockerfiles."""

import shlex
from functools import cache

import jinja2

from torchkiln.build import quoting
from torchkiln.templating import templates_in

CA_SECRET = "ca-bundle"
_CA_PATH = f"/dev/kiln-{CA_SECRET}"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")


def render_template(name: str, **values: object) -> str:
    return _environment().get_template(f"dockerfile/{name}.j2").render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = templates_in()
    environment.globals |= {
        "bash": quoting.BASH,
        "step_shell": quoting.STEP_SHELL,
        "ca_secret": CA_SECRET,
        "ca_path": _CA_PATH,
        "ca_variables": dict.fromkeys(_CA_VARIABLES, _CA_PATH),
    }
    environment.filters |= {
        "archive_substitution": quoting.archive_substitution,
        "comment": quoting.comment,
        "extension": quoting.extension,
        "json": quoting.json_array,
        "lines": str.splitlines,
        "passed_texts": lambda texts: list(quoting.passed_texts(texts)),
        "pins": lambda packages: " ".join(f"{p.name}=={p.version}" for p in packages),
        "script": quoting.script,
        "sh": shlex.quote,
        "value": quoting.value,
    }
    return environment
