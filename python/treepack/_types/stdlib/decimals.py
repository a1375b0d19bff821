"""`Decimal`, stored as its exact text."""

from __future__ import annotations

import decimal

from treepack._types.kind import Kind, scalar_kind

# The thread's own context could round a value, change the case of its "E", or turn bad text into
# NaN. This one holds every `Decimal` exactly, and raises for any text that it would have to change.
_EXACT_CONTEXT = decimal.Context(
    prec=decimal.MAX_PREC,
    Emin=decimal.MIN_EMIN,
    Emax=decimal.MAX_EMAX,
    capitals=1,
    clamp=0,
    traps=[decimal.InvalidOperation, decimal.Inexact, decimal.Rounded, decimal.Clamped],
)
_DECIMAL = scalar_kind(
    "Decimal",
    _EXACT_CONTEXT.to_sci_string,
    _EXACT_CONTEXT.create_decimal,
    str,
    invalid=decimal.DecimalException,
    cost=1,
)

KINDS: dict[type, Kind] = {decimal.Decimal: _DECIMAL}
