"""Ranks are replaced after a failed recipe, which takes seconds. So these record their failure."""

from contextlib import ExitStack
from unittest.mock import patch


def attempt(body, trial, *patches):
    """If `body` has collectives, every rank must fail at the same place, or the rest would wait."""
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        try:
            body(trial)
        except Exception as error:
            trial.record("failure", str(error))


def wrapped(owner, name, replacement):
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))
