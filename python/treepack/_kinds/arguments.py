"""The `Namespace` of argparse."""

from __future__ import annotations

from argparse import Namespace
from functools import partial

from treepack._kinds.containers import decode_namespace
from treepack._kinds.kind import later_kind

_decode = partial(decode_namespace, Namespace)
KINDS = {Namespace: later_kind("argparse.Namespace", vars, _decode, extra=lambda _: None)}
