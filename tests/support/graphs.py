"""Random graphs of objects, with repeats, cycles and classes that pickle themselves."""

import collections
import dataclasses
import datetime
import random
import types

import numpy as np


class Plain:
    def __init__(self):
        self.items = []


class Slotted:
    __slots__ = ("first", "rest")

    def __init__(self):
        self.first, self.rest = None, []


class Reduced:
    """It gives pickle a new list each time, and its items one by one."""

    def __init__(self, label="made by __reduce__"):
        self.label, self.items = label, []

    def append(self, item):
        self.items.append(item)

    def __reduce__(self):
        return Reduced, (), None, iter(list(self.items))


class Table(dict):
    pass


@dataclasses.dataclass
class Record:
    items: list = dataclasses.field(default_factory=list)
    other: object = None


@dataclasses.dataclass(eq=False)
class Node:
    items: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Secretive:
    items: list = dataclasses.field(default_factory=list)
    token: str = "secret"

    def __getstate__(self):
        return {"items": self.items, "token": "dropped"}


Pair = collections.namedtuple("Pair", "left right")

_HOLDERS = [
    *(list, list, dict, dict, collections.deque, collections.OrderedDict, types.SimpleNamespace),
    *(Plain, Slotted, Reduced, Table, Record, Record, Node, Secretive),
]


def _add(holder, child, choose):
    if isinstance(holder, dict):
        is_key = type(child) in (Plain, Node) and choose.random() < 0.5
        holder[child if is_key else len(holder)] = child
    elif isinstance(holder, types.SimpleNamespace):
        setattr(holder, f"a{len(vars(holder))}", child)
    elif type(holder) is Record and holder.other is None:
        holder.other = child
    elif type(holder) is Slotted:
        holder.first, holder.rest = child, [holder.first, *holder.rest]
    else:
        getattr(holder, "items", holder).append(child)


def random_graph(seed):
    choose = random.Random(seed)
    kinds = choose.sample(_HOLDERS, choose.randint(2, len(_HOLDERS)))
    holders = [choose.choice(kinds)() for _ in range(choose.randint(1, 25))]
    leaves = [np.arange(3), np.ones(2000), bytearray(b"ab"), {1, 2}, len, datetime.date.min, "text"]
    backwards = choose.choice([0, 0, 0.05, 0.3])
    for index, holder in enumerate(holders):
        for _ in range(choose.randint(0, 4)):
            others = holders if choose.random() < backwards else holders[index + 1 :]
            child = choose.choice(others if others and choose.random() < 0.7 else leaves)
            if choose.random() < 0.15:
                child = choose.choice([tuple, Pair._make])([child, choose.random()])
                leaves += [child] * (backwards > 0)
            _add(holder, child, choose)
    return [holders[0], *choose.choices(holders, k=choose.randint(0, 3))]


def describe(graph):
    """Plain data that is equal for graphs with the same types, values and shared objects."""
    numbers, pending, lines = {}, [], []

    def name(value):
        if value is None or isinstance(value, str | int | float | datetime.date | type(len)):
            return repr(value)
        # A copy of a constant is as good.
        if type(value) is tuple and type(value[0]) is str:
            return repr(value)
        if id(value) not in numbers:
            numbers[id(value)] = len(numbers)
            pending.append(value)
        return numbers[id(value)]

    name(graph)
    for value in pending:
        if isinstance(value, np.ndarray | bytearray | set):
            parts = [repr(list(value)[:3]), len(value)]
        elif isinstance(value, dict):
            parts = [part for entry in value.items() for part in entry]
        elif isinstance(value, list | tuple | collections.deque):
            parts = list(value)
        elif type(value) is Slotted:
            parts = [value.first, value.rest]
        else:
            parts = [part for entry in vars(value).items() for part in entry]
        lines.append((type(value).__name__, *map(name, parts)))
    return lines
