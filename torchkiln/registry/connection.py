"""HTTP to one registry: TLS, logging in, retries and time limits."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from torchkiln import interruption
from torchkiln.errors import Failed, Unavailable
from torchkiln.reference import address_of, is_loopback, may_speak_http
from torchkiln.registry.auth import authorization, is_bearer
from torchkiln.registry.trust import TrustAdapter, private_cas

MAX_BYTES = 32_000_000  # of what is held in memory; layers and SBOMs are streamed
CHUNK_BYTES = 1 << 20
PAUSES: tuple[float, ...] = (0.2, 1, 3)
CONNECT_SECONDS: float = 10
SILENCE_SECONDS: float = 60
_LONGEST_PAUSE = 30
_SLOWEST_STORAGE = 10e6  # bytes a second: a registry is silent while it stores an upload
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_TRY_AGAIN = "See that it runs and that this machine reaches it, then try again."
_SLOW_DOWN = "It limits requests. Wait, run `docker login` for a higher limit, or set `mirrors`."


class Denied(Failed):
    """HTTP 401 or 403."""


class Rejected(Failed):
    """HTTP 400."""


@dataclass(frozen=True)
class Upload:
    """A body that requests streams under a Content-Length, from its start at each attempt."""

    size: int
    chunks: Callable[[], Iterable[bytes]]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.chunks())


class _Session(requests.Session):
    """requests would add ~/.netrc's logins, to a first request and after each redirect."""

    def __init__(self) -> None:
        super().__init__()
        self.auth = lambda request: request

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        if urlsplit(prepared_request.url)[:2] != urlsplit(response.request.url)[:2]:
            prepared_request.headers.pop("Authorization", None)

    def send(self, request: Any, **options: Any) -> requests.Response:
        # Docker uses no proxy for loopback either. A company's would reach its own machine.
        if is_loopback(urlsplit(request.url).netloc):
            options["proxies"] = {}
        return super().send(request, **options)


class Connection:
    def __init__(self, host: str, insecure: Collection[str] = (), ca_bundle: Path | None = None):
        self.host = host
        self._base_url = f"https://{address_of(host)}"
        self._may_use_http = may_speak_http(host, insecure)
        self._authorization: str | None = None
        self._session = _Session()
        self._session.mount("https://", TrustAdapter(private_cas(host, ca_bundle)))

    def request(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        tolerated: Collection[int] = (),
        **options: Any,
    ) -> requests.Response:
        """Return a success, or an answer with a tolerated status, such as 404. Others raise."""
        if self._may_use_http:
            self._choose_scheme()
        url = urljoin(self._base_url, path)
        ours = url.startswith(f"{self._base_url}/")

        def send() -> requests.Response:
            login = {"Authorization": self._authorization if ours else None}
            return self._send(method, url, headers={**(headers or {}), **login}, **options)

        def is_challenge() -> bool:
            return response.status_code == 401 and response.url.startswith(f"{self._base_url}/")

        response = send()
        challenge = response.headers.get("WWW-Authenticate")
        if is_challenge() and is_bearer(self._authorization) and not is_bearer(challenge):
            # Harbor names its token service only to a request that has no token, not a stale one.
            self._authorization = None
            response = send()
        if is_challenge():
            self._authorization = authorization(self.host, response, self._send)
            response = send()
        if response.ok or response.status_code in tolerated:
            return response
        denied = response.status_code in (401, 403)
        raise (Denied if denied else Rejected if response.status_code == 400 else Failed)(
            f"{self.host} refused {method} {urlsplit(url).path} with HTTP {response.status_code}.",
            f"Run `docker login {self.host}` with an account that may do this." if denied else "",
            detail=response.text[:500],
        )

    def pages(self, path: str, *, tolerated: Collection[int] = ()) -> Iterator[requests.Response]:
        """A list, page by page. The first may be absent, but a later one must be there."""
        paths = [path]
        for each in paths:
            response = self.request("GET", each, tolerated=tolerated if len(paths) == 1 else ())
            yield response
            if (following := response.links.get("next", {}).get("url")) and following not in paths:
                paths.append(following)

    def download(self, path: str) -> Iterator[bytes]:
        """Stream a body of any size. After a cut, go on from where it stopped."""
        received, pauses = 0, iter(PAUSES)
        while True:
            rest = {"Range": f"bytes={received}-"} if received else {}
            with self.request("GET", path, headers=rest, streamed=True) as response:
                position = received if response.status_code == 206 else 0
                try:
                    for chunk in response.iter_content(CHUNK_BYTES):
                        position += len(chunk)
                        if position > received:
                            yield chunk[received - position :]
                            received, pauses = position, iter(PAUSES)
                    return
                except requests.RequestException as error:
                    if (pause := next(pauses, None)) is None:
                        raise self._unavailable(path, _reason(error)) from None
            time.sleep(pause)

    def _choose_scheme(self) -> None:
        """As Docker does for loopback and insecure registries: TLS if it is offered, else HTTP."""
        self._may_use_http = False
        try:
            timeout = CONNECT_SECONDS, SILENCE_SECONDS
            self._session.head(f"{self._base_url}/v2/", timeout=timeout)
        except requests.RequestException as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                self._base_url = f"http://{self.host}"

    def _send(
        self, method: str, url: str, streamed: bool = False, **options: Any
    ) -> requests.Response:
        storing = len(options.get("data") or ()) / _SLOWEST_STORAGE
        options["timeout"] = CONNECT_SECONDS + storing, SILENCE_SECONDS + storing
        for pause in (*PAUSES, None):
            interruption.check()
            asked, said = "", ""
            try:
                response = self._session.request(method, url, stream=True, **options)
                if not (streamed and response.ok):
                    self._read_whole(response)  # here, so that a cut connection is retried
                if response.status_code not in _TRANSIENT:
                    return response
                reason = f"HTTP {response.status_code}"
                asked, said = response.headers.get("Retry-After", ""), response.text[:500]
            except requests.RequestException as error:
                reason = _reason(error)
                if (found := re.search(r"\[SSL[^(]+", str(error))) and "EOF" not in found[0]:
                    fix = "Set `ca_bundle` for a private CA, or `insecure_registries` for HTTP."
                    raise self._unavailable(url, found[0].strip(), fix) from None
            if pause is not None:
                time.sleep(min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause)
        raise self._unavailable(
            url, reason, _SLOW_DOWN if reason == "HTTP 429" else _TRY_AGAIN, said
        )

    def _read_whole(self, response: requests.Response) -> None:
        content = bytearray()
        for chunk in response.iter_content(CHUNK_BYTES):
            content += chunk
            if len(content) > MAX_BYTES:
                response.close()
                raise Failed(f"{self.host} sent more than {MAX_BYTES:,} bytes in one response.")
        response._content = bytes(content)  # requests has no limit of its own

    def _unavailable(
        self, url: str, reason: str, fix: str = _TRY_AGAIN, said: str = ""
    ) -> Unavailable:
        """Shows only the URL's host, because a signed URL is a credential."""
        host = urlsplit(url).netloc
        via = f" at {host}" if host and host != self.host else ""
        return Unavailable(
            f"The registry {self.host} does not respond{via}: {reason}.", fix, detail=said
        )


def _reason(error: requests.RequestException) -> str:
    found = re.search(r"\[Errno -?\d+\] ([^'\")]+)", str(error))
    return found[1] if found else type(error).__name__
