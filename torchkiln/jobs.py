"""Runs independent pieces of work in parallel."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from torchkiln import interruption

Item = TypeVar("Item", bound=Hashable)
Value = TypeVar("Value")
Result = TypeVar("Result")

_CLEAN_UP_SECONDS = 10
_POLL_SECONDS = 0.1


def map_in_parallel(
    function: Callable[[Value], Result], values: Sequence[Value], jobs: int
) -> list[Result]:
    results: dict[int, Result] = {}

    def work(index: int) -> None:
        results[index] = function(values[index])

    in_parallel(range(len(values)), work, jobs, after=lambda index: ())
    return [results[index] for index in range(len(values))]


def in_parallel(
    items: Sequence[Item],
    work: Callable[[Item], None],
    jobs: int,
    after: Callable[[Item], Iterable[Item]],
) -> None:
    """Call `work` for each item, in up to `jobs` threads.

    An item starts once those that it comes `after` have ended; they precede it in `items`. An
    exception in any thread, Ctrl-C among them, interrupts all and is raised here.
    """
    if jobs == 1 or len(items) == 1:
        for each in items:
            work(each)
        return
    waiting, unfinished = list(items), set(items)
    running: dict[Item, threading.Thread] = {}
    ended: SimpleQueue[tuple[Item, BaseException | None]] = SimpleQueue()
    stop = threading.Event()

    def job(item: Item) -> None:
        interruption.stop_on(stop)
        try:
            work(item)
        except BaseException as error:
            ended.put((item, error))
        else:
            ended.put((item, None))

    try:
        while unfinished:
            ready = (item for item in waiting if unfinished.isdisjoint(after(item)))
            if len(running) < jobs and (item := next(ready, None)) is not None:
                waiting.remove(item)
                # A daemon, so that one that waits for a silent server cannot keep us from exiting.
                running[item] = threading.Thread(target=job, args=(item,), daemon=True)
                running[item].start()
                continue
            item, error = _next_of(ended)
            if error:
                raise error
            unfinished.remove(item)
            del running[item]
    finally:
        stop.set()
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        for thread in filter(threading.Thread.is_alive, running.values()):
            thread.join(max(0, deadline - time.monotonic()))


class Background:
    """Work that runs beside a chain's tasks, and that may outlast the task that started it."""

    def __init__(self) -> None:
        self._started: dict[threading.Thread, threading.Event] = {}

    def start(self, work: Callable[[], None]) -> None:
        def job() -> None:
            interruption.stop_on(stop)
            with suppress(KeyboardInterrupt):
                work()

        thread, stop = threading.Thread(target=job, daemon=True), threading.Event()
        self._started[thread] = stop
        thread.start()

    def wait(self) -> None:
        for thread in self._started:
            while thread.is_alive():
                interruption.check()
                thread.join(_POLL_SECONDS)

    def stop(self) -> None:
        """Interrupt the work, and give it time to clean up."""
        while self._started:
            thread, stop = self._started.popitem()
            stop.set()
            thread.join(_CLEAN_UP_SECONDS)


def _next_of(queue: SimpleQueue[Value]) -> Value:
    while True:
        interruption.check()  # we may be a job ourselves
        with suppress(Empty):
            return queue.get(timeout=_POLL_SECONDS)
