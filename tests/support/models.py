"""Records of attrs, msgspec and pydantic, at the top of a module so that any process finds them."""

import functools
from typing import Any, Generic, TypeVar

import attr
import attrs
import msgspec
import pydantic

T = TypeVar("T")


@attrs.define
class Slotted:
    x: Any
    _y: Any = attrs.Factory(list)


@attr.s
class Classic:
    x = attr.ib(converter=lambda it: [it])
    y = attr.ib(default=3)


@attrs.frozen(cache_hash=True)
class Cached:
    x: Any
    y: Any = 3

    @functools.cached_property
    def pair(self):
        return self.x, self.y


class Struct(msgspec.Struct):
    x: Any
    y: Any = []

    def __post_init__(self):
        self.x = [self.x]


class Untracked(msgspec.Struct, gc=False, frozen=True, cache_hash=True):
    x: Any
    y: Any = 3


class Roomy(Struct, dict=True, weakref=True):
    z: int = 1


class Model(pydantic.BaseModel):
    x: Any
    y: Any = pydantic.Field(default_factory=list)


class Open(pydantic.BaseModel, Generic[T], extra="allow"):
    x: T
    y: Any = 3
    _secret: int = pydantic.PrivateAttr(default=5)


class Root(pydantic.RootModel[Any]):
    pass


def opened(x, y):
    model = Open(x=x, more=y)
    model._secret = y
    return model


# Each makes one from two values.
MAKERS = {
    **{cls.__name__: cls for cls in (Slotted, Classic, Cached, Struct, Untracked, Roomy)},
    "Model": lambda x, y: Model(x=x, y=y),
    "unset": lambda x, _: Model(x=x),
    "Open": opened,
    "Root": lambda x, y: Root([x, y]),
}
