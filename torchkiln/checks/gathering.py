"""Gathers the slow facts about an image in the background, while the quick checks run.

A check decides nothing here. It asks for its facts as if they had not been gathered, and finds
them ready, or waits for them, or meets their error itself.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import pytest

from torchkiln.certify.image.expected import Expected
from torchkiln.checks.examined import Examined

Gather = Callable[[Examined, Examined | None, Expected], object]
_MOST_AT_ONCE = 4  # each may take a gigabyte


def gathers(facts: Gather) -> pytest.MarkDecorator:
    """Mark a check with a function that asks the image the same slow questions.

    Checks that need the same facts name one function, or a second thread would only wait for it.
    """
    return pytest.mark.gathers.with_args(facts)


def gather_libraries(image: Examined, base: Examined | None, expected: Expected) -> object:
    return image.libraries


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gathers(facts): its facts are gathered in the background")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: bool(item.get_closest_marker("gathers")))


@pytest.fixture(scope="session", autouse=True)
def _gathering(
    request: pytest.FixtureRequest, image: Examined, base: Examined | None, expected: Expected
) -> None:
    marks = (item.get_closest_marker("gathers") for item in request.session.items)
    waiting: deque[Gather] = deque(dict.fromkeys(mark.args[0] for mark in marks if mark))

    def work() -> None:
        with suppress(IndexError):  # none is left
            while True:
                gather = waiting.pop()  # the last checks are the slowest
                with suppress(Exception, pytest.skip.Exception):
                    gather(image, base, expected)

    # An executor would make an interrupted run wait for its threads.
    for _ in range(min(_MOST_AT_ONCE, os.cpu_count() or 1)):
        threading.Thread(target=work, daemon=True).start()
