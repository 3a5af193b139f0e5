"""Runs independent pieces of work in parallel."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self, TypeVar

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
    """Work that runs beside the caller's own, once it is started.

    The end of its `with` block waits for it, and an error in that block interrupts it.
    """

    def __init__(self, work: Callable[[], None] | None = None) -> None:
        self._work, self._stop = work, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if not error:
                self.wait()
        finally:
            self._stop.set()
            if self.is_running:
                self._thread.join(_CLEAN_UP_SECONDS)

    def start(self) -> None:
        if self._work:
            self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self) -> None:
        while self.is_running:
            interruption.check()
            self._thread.join(_POLL_SECONDS)

    def _run(self) -> None:
        assert self._work, "only work is started"
        interruption.stop_on(self._stop)
        with suppress(KeyboardInterrupt):
            self._work()


def _next_of(queue: SimpleQueue[Value]) -> Value:
    while True:
        interruption.check()  # we may be a job ourselves
        with suppress(Empty):
            return queue.get(timeout=_POLL_SECONDS)
