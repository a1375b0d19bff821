"""The two private names of torch's data loader that `collate` uses. No public call replaces them.

Under a version of torch that lacks one, it is None here, and `collate` manages without it.
"""

from __future__ import annotations

import importlib
from typing import Any

from torch.utils.data import default_collate


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


# The loader re-raises one of these when its batch is due, and then goes on to the next batch.
ExceptionWrapper = _find("torch._utils", "ExceptionWrapper")
# `default_collate`'s table of handlers by type. torch's manual tells users to add their own to it.
COLLATE_HANDLERS = _find("torch.utils.data._utils.collate", "default_collate_fn_map")


def has_custom_handler(sample: Any) -> bool:
    """Whether `default_collate` would pass `sample` to a handler that the user has added."""
    handlers = COLLATE_HANDLERS or {}
    handler = handlers.get(type(sample)) or next(
        (handlers[cls] for cls in handlers if isinstance(sample, cls)), None
    )
    return handler is not None and _is_custom(handler)


def is_handler_replaced(cls: type) -> bool:
    """Whether the user has replaced torch's own handler for `cls`."""
    return COLLATE_HANDLERS is not None and _is_custom(COLLATE_HANDLERS[cls])


def _is_custom(handler: Any) -> bool:
    return bool(getattr(handler, "__module__", None) != default_collate.__module__)
