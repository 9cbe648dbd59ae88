"""Telling a slip of the finger from a name that differs on purpose."""

import re


def differ_only_in_digits(one: str, other: str) -> bool:
    """Runs, checkpoints and sizes of a model are numbered, so such names differ on purpose."""
    return re.sub(r"\d", "", one) == re.sub(r"\d", "", other)


def is_one_slip(typed: str, meant: str) -> bool:
    """Tell whether one has a letter more than the other, or the same letters in another order. Digits are no slips."""
    shorter, longer = sorted((typed, meant), key=len)
    without_one = (longer[:at] + longer[at + 1 :] for at in range(len(longer)) if not longer[at].isdigit())
    return shorter in without_one or sorted(shorter) == sorted(longer)
