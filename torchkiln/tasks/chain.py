"""Makes a chain of tasks one run, with shared flags and one exit status."""

from __future__ import annotations

import inspect
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.executor import Executor
from invoke.tasks import Task

from torchkiln import terminal
from torchkiln.errors import KilnError, explaining_system_errors
from torchkiln.run.options import Goal, Options
from torchkiln.spec.folders import find_root
from torchkiln.tasks.declaration import KilnTask, Uploads
from torchkiln.tasks.loading import loaded

if TYPE_CHECKING:
    from torchkiln.run.run import Run

Flags = Mapping[str, Any]
_INTERRUPTED = 130
_SHARED_HELP = {
    "image": "NAME or NAME:VARIANT. Repeatable; applies to the whole chain.",
    "all": "Also take the variants that this machine cannot certify.",
    "locked": "Fail on a missing or stale lock, instead of renewing it.",
    "build_arg": "NAME=VALUE, for one of the spec's `args`. Repeatable.",
    "jobs": "How many images to build or push in parallel. Tests run one at a time.",
    "verbose": "Show every step, and a table of all checks.",
}
_current: ContextVar[Run | None] = ContextVar("run", default=None)


class ChainExecutor(Executor):
    """Runs a chain of tasks as one run.

    invoke's own executor gives a flag to one task alone, and ends a chain at its first failure.
    """

    def execute(self, *tasks: Any) -> Any:
        calls = self.normalize(tasks)
        for call in calls:
            call.task = loaded(call.task)
        with _running([(call.task, call.kwargs) for call in calls]):
            # The run now has the shared flags. Any that still reach a task are its caller's own.
            rest = [
                (
                    call.called_as,
                    _own(call.kwargs) if isinstance(call.task, KilnTask) else call.kwargs,
                )
                for call in calls
                if call.called_as
            ]
            return super().execute(*rest)


def kiln_task(
    *, selects: bool = False, uploads: Uploads = None, **help_: str
) -> Callable[[Callable[..., None]], Task[Any]]:
    """Turn `function(run, ...)` into a task. `selects` adds the flags that choose images."""

    def decorate(function: Callable[..., None]) -> Task[Any]:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        own = list(inspect.signature(function).parameters.values())[1:]
        shared = [inspect.Parameter(f.name, kind, default=f.default) for f in fields(Options)]
        parameters = [*own, *(shared if selects else ())]
        signature = inspect.Signature([inspect.Parameter("context", kind), *parameters])
        repeatable = [each.name for each in parameters if each.default == ()]

        def body(context: Context, *arguments: Any, **keywords: Any) -> None:
            if context.config.run.dry:
                terminal.say(f"Would run `{function.__name__}`; with --dry, nothing is done.")
                return
            _, *given = signature.bind(context, *arguments, **keywords).arguments.items()
            flags = {k: [v] if k in repeatable and isinstance(v, str) else v for k, v in given}
            with _running([(task, flags)]) as run:
                function(run, **_own(flags))

        body.__name__, body.__doc__ = function.__name__, function.__doc__
        body.__signature__ = signature  # type: ignore[attr-defined]
        described = {**help_, **(_SHARED_HELP if selects else {})}
        task = KilnTask(body, help=described, iterable=repeatable, auto_shortflags=False)
        task.uploads = uploads
        return task

    return decorate


def _own(flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name not in _SHARED_HELP}


def _options(all_flags: Sequence[Flags], usual: Options) -> Options:
    """Merge the shared flags of a chain. Repeatable ones add up, and otherwise the last counts."""
    given: dict[str, Any] = {}
    for name, value in ((k, v) for flags in all_flags for k, v in flags.items()):
        if name in ("image", "build_arg"):
            # A workspace's own task may have a flag of that name that is no list of ours.
            if value and isinstance(value, list | tuple):
                given[name] = (*given.get(name, ()), *value)
        elif name in _SHARED_HELP and value:
            given[name] = value
    return replace(usual, **given)


def goal_of(calls: Sequence[tuple[Task[Any], Flags]]) -> Goal:
    uploads = [getattr(task, "uploads", None) for task, _ in calls]
    insists = any(flags.get("force") or flags.get("only") for _, flags in calls)
    return Goal(any(uploads[-1:]) and not insists, "releases" in uploads, any(uploads))


@contextmanager
def _running(calls: Sequence[tuple[Task[Any], Flags]]) -> Iterator[Run]:
    """Join the chain's run; or begin one, and turn its end into an exit status."""
    from torchkiln.run.run import Run
    from torchkiln.run.services import Services

    chain, all_flags = _current.get(), [flags for _, flags in calls]
    options = _options(all_flags, chain.options if chain else Options())
    if options.verbose:
        terminal.be_verbose()
    if chain:
        # A task that is called with flags of its own has its own selection, and shares failures.
        yield chain if options == chain.options else replace(chain, options=options)
        return
    if any(flags.get("json") for flags in all_flags):
        terminal.keep_stdout_for_json()
    run = Run(Services(find_root(Path.cwd())), options, goal_of(calls))
    token = _current.set(run)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that containers are removed
    try:
        with explaining_system_errors():
            yield run
    except KilnError as error:
        terminal.say(error, "red")
        raise Exit(code=error.exit_status) from None
    except KeyboardInterrupt:
        terminal.end_progress()
        raise Exit("Interrupted.", code=_INTERRUPTED) from None
    finally:
        _current.reset(token)
        run.services.background.stop()
    if run.failures:  # each was shown in full when it happened
        terminal.say(f"Failed: {', '.join(run.failures)}", "bold red")
        raise Exit(code=max(failure.exit_status for failure in run.failures.values()))
