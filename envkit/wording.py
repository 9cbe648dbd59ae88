"""Numbers and lists, written for people."""

from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(items: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more


def ranges(values: Iterable[int]) -> str:
    """Return numbers as people write ranks, such as 0-3,7."""
    runs: list[list[int]] = []
    for value in sorted(set(values)):
        if runs and runs[-1][1] == value - 1:
            runs[-1][1] = value
        else:
            runs.append([value, value])
    words = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    return ",".join(words if len(words) <= 12 else [*words[:12], "..."])


def in_units(size: int) -> str:
    """Return a number of bytes as people say it."""
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} bytes"


def ranks_text(numbers: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2,7"."""
    numbers = set(numbers)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {ranges(numbers)}"
