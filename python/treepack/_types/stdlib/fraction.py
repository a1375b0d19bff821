"""`Fraction`, stored as its numerator and denominator."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

from treepack._types.kind import checked_tuple, damaged, value_kind

_NAME = "fractions.Fraction"


def _cost(state: Any) -> int:
    """Charge for the quadratic time of reducing the fraction, so that `max_size` bounds it."""
    numerator, denominator = checked_tuple(state, _NAME, int, int)
    return int(numerator.bit_length() * denominator.bit_length() >> 14)


def _decode(state: Any) -> Fraction:
    if state[1] < 1:
        raise damaged(_NAME)
    return Fraction(*state)


KINDS = {
    Fraction: value_kind(
        _NAME, Fraction.as_integer_ratio, _decode, feature="more types", cost=_cost
    )
}
