"""Answers a registry's challenge with the credentials that Docker holds for it."""

import base64
from collections.abc import Callable
from urllib.parse import urlsplit
from urllib.request import parse_http_list

import docker.auth
import requests
from docker.errors import DockerException

from torchkiln.credentials import conceal
from torchkiln.errors import Failed, Unavailable


def authorization(
    host: str, refusal: requests.Response, send: Callable[..., requests.Response]
) -> str | None:
    """The Authorization header that the 401 in `refusal` asks for."""
    scheme, _, text = refusal.headers.get("WWW-Authenticate", "").partition(" ")
    login = _login(host)
    basic = None
    if login.get("password"):
        pair = f"{login.get('username', '')}:{conceal(login['password'])}"
        basic = f"Basic {conceal(base64.b64encode(pair.encode()).decode())}"
    pairs = (item.partition("=") for item in parse_http_list(text))
    challenge = {key.lower(): value.strip('"') for key, _, value in pairs}
    if scheme.lower() != "bearer" or not (realm := challenge.get("realm")):
        return basic
    if urlsplit(refusal.url).scheme == "https" and urlsplit(realm).scheme != "https":
        raise Failed(f"{host} asks for credentials over plain HTTP, at {realm}.", "Fix its realm.")

    query = {"service": challenge.get("service"), "scope": (challenge.get("scope") or "").split()}
    if identity := login.get("identitytoken"):
        grant = {"grant_type": "refresh_token", "refresh_token": conceal(identity)}
        form = {**query, **grant, "client_id": "torchkiln"}
        response = send("POST", realm, data=form, allow_redirects=False)  # a 307 would pass it on
    else:
        response = send("GET", realm, params=query, headers={"Authorization": basic})
    try:
        token = response.json().get("token") or response.json().get("access_token")
    except (ValueError, AttributeError):
        return None
    return f"Bearer {conceal(token)}" if response.ok and isinstance(token, str) else None


def is_bearer(header: str | None) -> bool:
    return (header or "").lower().startswith("bearer ")


def _login(host: str) -> dict[str, str]:
    try:
        login = docker.auth.load_config().resolve_authconfig(host) or {}
    except DockerException as error:
        cause = f"Docker's credentials for {host} cannot be read: {error}"
        raise Unavailable(cause, "See the credential helper in ~/.docker/config.json.") from None
    return {key.lower(): value for key, value in login.items()}
