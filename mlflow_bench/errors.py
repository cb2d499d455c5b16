"""The error that is shown to users as a sentence, and help with wording it."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# The disk, the user's quota on it, or the limit on a file's size.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Refusal(Exception):
    """What was asked for cannot be done. The message names the cause and the fix.

    It is shown without a traceback. Before the first trial it ends the command with status 2;
    inside a trial it fails that variant.
    """


class DiskFull(Refusal):
    """It interrupts a benchmark, and fails no variant."""

    def __init__(self, where: object) -> None:
        self.where = str(where)
        super().__init__(
            f"the disk is full at {where}; free some space or raise its limit, then `mlflow-bench resume` "
            "(or run again, if no trial had begun)"
        )


@contextmanager
def full_disk_interrupts(where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise DiskFull(error.filename or where) from None


def suggest(given: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of an error message: the nearest known name, or else `otherwise`, which by default lists them all."""
    names = list(dict.fromkeys(known))
    lowered = {name.lower(): name for name in names}
    if near := difflib.get_close_matches(given.lower(), lowered, n=1):
        return f"did you mean {lowered[near[0]]!r}?"
    return otherwise or (f"choose from {', '.join(names)}" if names else "there are none")
