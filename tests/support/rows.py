"""Helpers for the tests of the row form."""

import dataclasses
from typing import Any

from treepack import register


def around(*thresholds):
    return [threshold + offset for threshold in thresholds for offset in (-1, 0, 1)]


def record_class(class_name, /, **defaults):
    """Register a dataclass, in place of any of that name. A type stands for a default factory."""
    fields = [
        (key, Any, dataclasses.field(default_factory=default) if callable(default) else default)
        for key, default in defaults.items()
    ]
    return register(dataclasses.make_dataclass(class_name, fields))


def add_many(container):
    if isinstance(container, list):
        container += range(5000)
    else:
        container.update(dict.fromkeys(range(5000)))
