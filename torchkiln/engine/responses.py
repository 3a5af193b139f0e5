"""Turns the engine's errors and progress events into ours."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from docker.errors import APIError, DockerException
from urllib3.exceptions import HTTPError

from torchkiln import interruption
from torchkiln.errors import Failed, Unavailable

_LAYER_IS_DONE = ("Pushed", "Layer already", "Mounted from", "Pull complete", "Already exists")
_REPORT_SECONDS = 5
_NETWORK_FAULT = re.compile(r"dial tcp|connection re|timeout|no such host|EOF|HTTP status: 5")
START_ONE = "Start Docker, or run `./run`, which starts a private engine where it can."


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise _refusal(action, str(error.explanation)) from None
    except KeyError as error:  # the SDK expects a `message`, which Podman's push errors lack
        if (response := getattr(error.__context__, "response", None)) is None:
            raise
        raise _refusal(action, response.json().get("error", response.text)) from None
    except (DockerException, HTTPError, OSError) as error:
        cause = f"The Docker engine did not respond when asked to {action}."
        raise Unavailable(cause, START_ONE, detail=str(error)) from None


def _refusal(action: str, reason: str) -> Failed | Unavailable:
    cause = f"The engine could not {action}: {reason}"
    if _NETWORK_FAULT.search(reason):
        return Unavailable(cause, "See that the engine's machine reaches the registry.")
    needs_login = re.search("denied|unauthorized|auth", reason)
    return Failed(cause, "Run `docker login` for that registry." if needs_login else "")


def follow(events: Iterable[dict[str, Any]], action: str, report: Callable[[str], None]) -> None:
    """The engine names every layer at the start, and its size only once it begins to move."""
    layers: dict[str, str] = {}
    moved: dict[str, tuple[int, int]] = {}
    reported = time.monotonic()
    for event in events:
        interruption.check()
        if "error" in event:
            raise _refusal(action, event["error"])
        status, detail = event.get("status", ""), event.get("progressDetail")
        if detail is not None and "id" in event:
            layers[event["id"]] = status
        if detail and status in ("Downloading", "Pushing"):
            current = detail.get("current", 0)
            moved[event["id"]] = current, max(current, detail.get("total", 0))
        if moved and time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            done = sum(each.startswith(_LAYER_IS_DONE) for each in layers.values())
            sent, total = (sum(sizes) / 1e6 for sizes in zip(*moved.values(), strict=True))
            report(f"{sent:,.0f} of {total:,.0f} MB, {done} of {len(layers)} layers")
