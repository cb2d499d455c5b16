"""The error that is shown to users as a sentence, and help with wording it."""

import difflib
from collections.abc import Iterable


class Refusal(Exception):
    """What was asked for cannot be done. The message names the cause and the fix.

    It is shown without a traceback. Before the first trial it ends the command with status 2;
    inside a trial it fails that variant.
    """


def suggest(given: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of an error message: the nearest known name, or else `otherwise`, which by default lists them all."""
    names = list(dict.fromkeys(known))
    lowered = {name.lower(): name for name in names}
    if near := difflib.get_close_matches(given.lower(), lowered, n=1):
        return f"did you mean {lowered[near[0]]!r}?"
    return otherwise or (f"choose from {', '.join(names)}" if names else "there are none")
