"""Balanced order."""


def balanced(count: int, turn: int) -> list[int]:
    """The order of `count` items in one turn: a row of a Williams design.

    Over a full cycle (`count` turns, or twice that for an odd count) each item is in each place,
    and follows each other item, equally often. For two items it is AB, BA, AB, ...
    """
    first = [(step + 1) // 2 if step % 2 else (count - step // 2) % count for step in range(count)]
    shift, mirrored = divmod(turn, 2) if count % 2 else (turn, 0)
    row = [(item + shift) % count for item in first]
    return row[::-1] if mirrored else row
