"""Small frames that try to demand huge memory or time. Each function returns one."""

import dataclasses
import itertools
import sys

from format.craft import Craft, blocks, compress, constant, row_bytes, seal, steps, table, varint
from treepack import register

DEMANDS = {}
HUGE = 2**40
UINT8 = b"\x06"
SET = 2


def demand(write, name=None, data=b""):
    """Adds the frame whose root `write(craft)` returns."""

    def frame():
        craft = Craft(data)
        return craft.frame(write(craft))

    DEMANDS[name or write.__name__] = frame


def void(size):
    return b"\x66" + varint(size)


def structured(size, formats, step=0):
    description = b"\x67\0" + varint(size) + varint(len(formats))
    for index, form in enumerate(formats):
        description += b"\x04%04d\0" % index + varint(index * step) + form
    return description


def subarray(dims, base):
    return b"\x68" + varint(len(dims)) + b"".join(map(varint, dims)) + base


def nones(craft, n=1):
    return craft.column("none", n)


def repeated(craft, text, n):
    return craft.column("coded", n, craft.text(text), constant(0))


def record(craft, fields, n=1):
    return craft.column("record", n, len(fields), *fields, *fields.values())


def big_ints(craft, values):
    size = max(values).bit_length() // 8 + 1
    blob = b"".join(value.to_bytes(size, "little") for value in values)
    return craft.column("big int", len(values), len(blob), steps(size), blob=blob)


# Columns of n items that take no room.
FREE_ITEMS = {
    "nones": nones,
    "bools": lambda c, n: c.column("bool", n, constant(1)),
    "ints": lambda c, n: c.ints(10**15, n),
    "strings": lambda c, n: c.column("str", n, 0, steps(0)),
    "bytearrays": lambda c, n: c.column("bytearray", n, 0, steps(0)),
    "words": lambda c, n: repeated(c, "word", n),
    "lists": lambda c, n: c.list(nones(c, 0), 0, n),
    "sets": lambda c, n: c.list(nones(c, n), 1, n, SET),
    "tuples": lambda c, n: c.tuple(n=n),
    "records": lambda c, n: record(c, {c.text("key"): nones(c, n)}, n),
    "maps": lambda c, n: c.column("map", n, nones(c, n), nones(c, n), steps(1)),
    "arrays": lambda c, n: c.arrays(UINT8, (0,) * 32, n),
    "mixed": lambda c, n: c.column("mixed", n, 1, constant(0), constant(0), nones(c, n)),
    "references": lambda c, n: c.references(c.arrays(UINT8, (0,)), n),
    "deques": lambda c, n: c.custom(1, "deque", c.list(nones(c, 0), 0, n), nones(c, n), n=n),
    "masked arrays": lambda c, n: c.custom(
        0,
        "numpy.MaskedArray",
        c.tuple(c.arrays(UINT8, (0,), n), nones(c, n), nones(c, n), FREE_ITEMS["bools"](c, n), n=n),
        n=n,
    ),
}
for _name, _items in FREE_ITEMS.items():
    demand(lambda c, items=_items: c.list(items(c, HUGE), HUGE), f"countless {_name}")

# Each of these copies its text.
for _name in ["numpy.str_", "Decimal", "PurePosixPath"]:
    demand(
        lambda c, name=_name: c.list(
            c.custom(0, name, repeated(c, "1" * 50_000, 99_999), n=99_999), 99_999
        ),
        f"one long text in many a {_name}",
    )


@demand
def links_that_double(craft):
    level = nones(craft)
    for _ in range(200):
        level = craft.tuple(level, level)
    return level


@demand
def links_that_double_over_a_long_chain(craft):
    level = nones(craft)
    for _ in range(5000):
        level = craft.column("mixed", 1, 1, constant(0), constant(0), level)
    for _ in range(30):
        level = craft.tuple(level, level)
    return level


@demand
def one_blob_through_many_links(craft):
    return craft.tuple(*[craft.blobs("bytearray", [bytes(60_000)])] * 60_000)


def doubled_pair(craft, flavor=4, name="golden.Edge"):
    """An object of 2^100 leaves, which references build in 100 steps."""
    level = nones(craft)
    for _ in range(100):
        fields = record(craft, {craft.text("source"): level, craft.text("target"): level})
        level = craft.references(craft.custom(flavor, name, fields))
    return level


@register(name="demands.Frozen")
@dataclasses.dataclass(frozen=True)
class Frozen:
    source: object
    target: object


@demand
def a_doubled_key_of_an_unknown_type(craft):
    """A view gives its state, a tuple, in its place."""
    level = nones(craft)
    for _ in range(100):
        level = craft.references(craft.custom(2, "unknown", craft.tuple(level, level)))
    return record(craft, {level: nones(craft)})


@demand
def an_error_under_a_doubled_key(craft):
    return record(craft, {doubled_pair(craft): craft.column("bool", 1, constant(2))})


demand(lambda c: c.list(doubled_pair(c, 3, "demands.Frozen"), 1, type=SET), "a doubled dataclass")
demand(lambda c: record(c, {doubled_pair(c, 3, "unknown"): nones(c)}), "a doubled unknown record")
demand(lambda c: c.list(doubled_pair(c), 1, type=SET), "a doubled object in a set")
demand(lambda c: record(c, {doubled_pair(c): nones(c)}), "a doubled object as a key")
demand(lambda c: c.list(record(c, {doubled_pair(c): nones(c)}), 1), "a doubled key in a row")
demand(lambda c: c.column("map", 1, doubled_pair(c), nones(c), steps(1)), "a doubled map key")
for _flavor, _name in [(0, "Decimal"), (0, "numpy.str_"), (5, "golden.Split"), (3, "golden.Point")]:
    demand(
        lambda c, f=_flavor, n=_name: c.custom(f, n, doubled_pair(c)),
        f"a doubled state of a {_name}",
    )


def _rows_with_keys(craft, *keys, n=150_000):
    return craft.list(record(craft, {key: nones(craft, n) for key in keys}, n), n)


demand(
    lambda c: _rows_with_keys(c, c.list(nones(c, 10**6), 10**6, type=1)),
    "a long tuple key in many rows",
)
demand(lambda c: _rows_with_keys(c, big_ints(c, [1 << 2_000_000])), "a long int key in many rows")

_MODULUS = sys.hash_info.modulus
_COLLIDING = [1 + _MODULUS * step for step in range(60_000)]
demand(lambda c: c.list(big_ints(c, _COLLIDING), 60_000, type=SET), "colliding ints in a set")
demand(
    lambda c: c.column("map", 1, big_ints(c, _COLLIDING), nones(c, 60_000), steps(60_000)),
    "colliding ints in a dict",
)
demand(
    lambda c: _rows_with_keys(c, *(big_ints(c, [key]) for key in _COLLIDING[:3000]), n=250),
    "colliding keys in many rows",
)


@demand
def colliding_tuples(craft):
    """-1 and -2 have one hash, and so has every tuple of them."""
    rows = list(itertools.product(b"\xff\xfe", repeat=16))
    places = [
        craft.column("int", len(rows), b"\x81", bytes(place)) for place in zip(*rows, strict=True)
    ]
    return craft.list(craft.tuple(*places, n=len(rows)), len(rows), type=SET)


@demand
def a_decimal_that_collides_with_a_long_int(craft):
    """Comparing them converts the int, in quadratic time."""
    members = (
        craft.custom(0, "Decimal", craft.text("1")),
        big_ints(craft, [1 + (_MODULUS << 8_000_000)]),
    )
    return craft.list(
        craft.column("mixed", 2, 2, table([0, 1]), constant(0), *members), 2, type=SET
    )


_WIDE = structured(1, [UINT8] * 5000)
_DATA = bytes(100_000)
for _name, _dtype in {
    "V": void(0),
    "S": b"\x64\0",
    "U": b"\x65\0",
    "fields": structured(0, []),
}.items():
    demand(
        lambda c, dtype=_dtype: c.arrays(dtype, (2**60,)), f"countless items of no size, {_name}"
    )
demand(lambda c: c.list(c.arrays(void(2**31 - 1), (0,), 1000), 1000), "no items of a huge size")
demand(lambda c: c.arrays(structured(0, [subarray([2**20] * 3, void(0))]), (1,)), "a huge subarray")
demand(lambda c: c.tuple(*[c.arrays(_WIDE, (0,))] * 50_000), "a wide dtype through many links")
demand(
    lambda c: c.list(c.arrays(_WIDE, (1,), 200_000), 200_000), "many arrays of a wide dtype", _DATA
)
demand(
    lambda c: c.list(c.arrays(_WIDE, (), 100_000, 3), 100_000),
    "many scalars of a wide dtype",
    _DATA,
)
demand(lambda c: c.list(c.arrays(UINT8, (100_000,), 10**5), 10**5), "overlapping arrays", _DATA)
demand(lambda c: c.list(c.arrays(void(100_000), (), 10**5, 3), 10**5), "overlapping voids", _DATA)
demand(
    lambda c: c.list(c.arrays(b"\x64" + varint(100_000), (), 10**5, 3), 10**5),
    "overlapping strings",
    b"a" * 100_000,
)


@demand
def many_long_levels_of_lists(craft):
    level = craft.arrays(UINT8, (0,), 2_000_000)
    for _ in range(500):
        level = craft.list(level, 1, 2_000_000)
    return craft.list(level, 2_000_000)


demand(
    lambda c: c.list(c.tuple(c.arrays(UINT8, (100_000,), 50_000), n=50_000), 50_000),
    "overlapping arrays in tuples",
    _DATA,
)


def _masked(craft, data, mask, n=1):
    state = craft.tuple(data, mask, nones(craft, n), FREE_ITEMS["bools"](craft, n), n=n)
    return craft.list(craft.custom(0, "numpy.MaskedArray", state, n=n), n)


@demand
def a_mask_for_countless_items(craft):
    return _masked(craft, craft.arrays(structured(0, [void(0)]), (HUGE,)), nones(craft))


@demand
def many_masks_of_a_wide_dtype(craft):
    mask = structured(5000, [b"\x01"] * 5000, step=1)
    return _masked(
        craft, craft.arrays(_WIDE, (0,), 50_000), craft.arrays(mask, (0,), 50_000), 50_000
    )


@demand
def objects_in_a_huge_item(craft):
    shape = craft.tuple(craft.ints(1000))
    no = craft.column("bool", 1, constant(0))
    objects = craft.custom(
        1, "numpy.objects", craft.list(nones(craft, 1000), 1000), craft.tuple(shape, no)
    )
    names, titles, offsets = (
        craft.tuple(one) for one in (craft.text("a"), nones(craft), craft.ints(0))
    )
    layout = craft.tuple(names, titles, offsets, craft.ints(2**30), no)
    return craft.custom(0, "numpy.fields", craft.tuple(shape, no, layout, craft.tuple(objects)))


def _bomb(head, structure_size, data_size):
    """4 GiB of zeros after `head`, in about 150 kB."""
    size = 4 << 20
    pieces = [(size, compress(head.ljust(size, b"\0"), "zstd"))]
    pieces += [(size, compress(bytes(size), "zstd"))] * 1023
    return seal(blocks(pieces), structure_size, data_size, 48, codec="zstd")


_ARRAY = b"\x0a\x01\0\0\0\x06\x01\0" + constant((4 << 30) - 80) + constant(0)
DEMANDS["a compressed array"] = lambda: _bomb(_ARRAY, 80, (4 << 30) - 80)


def _many_links(kind, *fields):
    """60 million links, which is few enough to inflate."""
    craft = Craft()
    nones(craft)
    root = craft.column(kind, 1, 60_000_000, *fields, b"\x02" * 60_000_000)
    return craft.frame(root, codec="zstd", cuts=range(0, 60_000_000, 4 << 20))


DEMANDS["compressed links"] = lambda: _many_links("tuple")
DEMANDS["compressed variants"] = lambda: _many_links("mixed", constant(0), constant(0))


# Rows. These are the tags of a record, of a link to one item, and of a link to a list's items.
_RECORD, _ITEM, _ITEMS = b"\xdd", b"\xde", b"\xdf"
_LIST = b"\xd8"


def _row_list(craft, count, *fields):
    """A list in a row, of `count` times the value that `fields` make."""
    return craft.row(_LIST, count, row_bytes(fields) * count)


def _chain(craft, length):
    level = craft.row(b"\xb1", "id", 1)
    for _ in range(length):
        level = craft.row(_ITEM, level)
    return level


def _doubled(craft, level, times=100):
    for _ in range(times):
        level = craft.row(b"\xa2", _ITEM, level, _ITEM, level)
    return level


def _long_values(craft, n=2):
    """A row column whose last value can be reached only by skipping a million tokens."""
    return craft.row(_LIST, 10**6, bytes(10**6), b"\xb1\x82id\1" * (n - 1), n=n)


def _last_values(craft, n):
    """A column of `n` items, each of which is the second value of a long row."""
    row = _long_values(craft)
    rest = craft.column("sequence", 2, 0, row, table([1, 2]))
    return craft.column("reference", n, constant(_shared(craft, rest, 2).position), constant(1))


def _shared(craft, states, n):
    return craft.custom(2, "golden.Vocabulary", states, n=n)


def _many_records(craft, defaults, name="unknown"):
    return _row_list(craft, 300_000, _RECORD, craft.template(name, defaults), 0)


demand(lambda c: _doubled(c, nones(c)), "row links that double")
demand(lambda c: _doubled(c, _chain(c, 5000), 30), "row links that double over a long chain")
demand(lambda c: _row_list(c, 100_000, _ITEM, _chain(c, 50_000)), "many links to a long chain")
demand(lambda c: c.row(_ITEMS, nones(c, HUGE), HUGE), "a countless linked list")
demand(lambda c: _row_list(c, 10**5, _ITEMS, nones(c, 10**6), 10**6), "many long linked lists")
demand(lambda c: _row_list(c, 10**5, _ITEM, _long_values(c)), "one long row through many links")
demand(lambda c: _row_list(c, 10**5, _ITEM, c.row("a" * 10**6)), "one row's text in many links")
demand(lambda c: c.list(_last_values(c, 10**5), 10**5), "many references past a long value")
demand(lambda c: c.list(c.row(bytes(2 * 10**6), n=2 * 10**6), 2 * 10**6), "a row of many values")
demand(lambda c: c.row(b"\xa1" * 100_000, 0), "countless levels in a row")
demand(
    lambda c: c.row(b"\xa2" * 500, _LIST, 300_000, bytes(300_000 + 500)),
    "a long list that each of many levels must skip",
)
demand(
    lambda c: _row_list(
        c, 30_000, _ITEM, c.row(b"\xb2", "a", "id", _LIST, 200_000, bytes(200_000), 1)
    ),
    "a field after a long value, in many rows",
)
demand(
    lambda c: _row_list(c, 10**5, _ITEM, c.row(b"\xb1", "k" * 10**6, 0)),
    "a long key in a row, through many links",
)
demand(lambda c: _many_records(c, {"x": "a" * 10**6}), "a long default in many records")
demand(
    lambda c: _many_records(
        c, {"x": b"\xd7" + varint(10**6) + bytes(10**6), "y": 0}, "golden.Point"
    ),
    "a long bytearray default in many records",
)
demand(lambda c: _many_records(c, {"x" * 10**6: 0}), "a long field name in many records")
demand(lambda c: _many_records(c, {}, "x" * 10**6), "a long class name in many records")
demand(
    lambda c: _many_records(c, {f"f{field}": b"\xda\0" for field in range(64)}),
    "many records of empty sets",
)


@demand
def a_row_picked_item_by_item(craft):
    """A mixed column takes turns between two rows, so that each item could skip all before it."""
    count = 8000
    rows = [craft.row(b"\xb1\x82id\1" * count, n=count) for _ in range(2)]
    ranks = table(64 * (block + 1) for block in range((2 * count - 1) // 128) for _ in rows)
    mixed = craft.column("mixed", 2 * count, 2, b"\1" + b"\0\1" * count, ranks, *rows)
    return craft.list(mixed, 2 * count)


@demand
def shared_objects_whose_states_are_one_row(craft):
    """Each reference visits one object, whose state lies after those of all the others."""
    count = 20_000
    objects = _shared(craft, craft.row(bytes(count), n=count), count)
    references = craft.column("reference", count, constant(objects.position), table(range(count)))
    return craft.list(references, count)
