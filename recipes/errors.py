"""The expected errors. Each message gives a cause and, where there is one, a fix."""

import sys


class BadInput(Exception):
    """The user asked for something that cannot be done. Exit status 2."""


class Failed(Exception):
    """A check did not hold, or training broke down. Exit status 1."""


class NotRun(Exception):
    """This machine or this torch lacks something that the work needs."""


EXPECTED = (BadInput, Failed, NotRun)


def report(error: Exception) -> int:
    """Prints the error, and returns its exit status."""
    print(f"recipes: {error}", file=sys.stderr, flush=True)
    return 1 if isinstance(error, Failed) else 2
