"""Finding the nodes at fault by rounds of pairs. All pairs of a round run at once."""

from collections.abc import Callable, Sequence

Pair = tuple[str, str]
# The bus bandwidth of each pair: 0 for one that failed or hung. None when there is no time for a round.
Measure = Callable[[Sequence[Pair]], Sequence[float] | None]
_SLOW = 0.5


def find_culprits(nodes: Sequence[str], measure: Measure, floor: float = 0) -> list[str] | None:
    """The nodes that fail, or are slow, beside a node that is known to be good. None where that cannot be told.

    Each round tries as many suspects as there are good nodes, so the rounds grow with the logarithm
    of the nodes at most. With one bad node among many there are two.
    """
    measured: list[tuple[Pair, float]] = []
    for shift in range(3):
        order = [*nodes[shift:], *nodes[:shift]]
        pairs = list(zip(order[::2], order[1::2], strict=False))
        if (rates := measure(pairs)) is None:
            return None
        measured += zip(pairs, rates, strict=True)
        # One or two pairs do not show what speed is normal.
        if len(measured) > 2 and (shift or max(rates) > floor):
            break
    fastest_first = sorted((rate for _, rate in measured), reverse=True)
    floor = max(floor, fastest_first[len(measured) // 4] * _SLOW)
    good = list(dict.fromkeys(node for pair, rate in measured if rate > floor for node in pair))
    if not good:
        return None
    suspects = sorted(set(nodes) - set(good))
    culprits: list[str] = []
    while suspects:
        pairs = list(zip(good, suspects, strict=False))
        if (rates := measure(pairs)) is None:
            return None
        cleared = [suspect for (_, suspect), rate in zip(pairs, rates, strict=True) if rate > floor]
        if not cleared and len(suspects) > len(pairs):
            # Too many are bad to single them out.
            return None
        culprits += [suspect for _, suspect in pairs if suspect not in cleared]
        good, suspects = good + cleared, suspects[len(pairs) :]
        if len(culprits) > len(good):
            return None
    return culprits
