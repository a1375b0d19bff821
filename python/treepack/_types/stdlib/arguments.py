"""The `Namespace` of argparse."""

from __future__ import annotations

from argparse import Namespace
from functools import partial

from treepack._types.kind import container_kind
from treepack._types.stdlib.containers import decode_namespace

_decode = partial(decode_namespace, Namespace)
KINDS = {
    Namespace: container_kind(
        "argparse.Namespace", vars, _decode, feature="more types", extra=lambda _: None
    )
}
