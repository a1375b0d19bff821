"""The row columns of docs/format.md: tagged values, one after another."""

import struct

from format.reader_cursor import Cursor, check, distinct

NONE, FALSE, TRUE, FLOAT = 0xC8, 0xC9, 0xCA, 0xCB
STR, BYTES, DICT, BYTEARRAY, LIST, TUPLE, SET, FROZENSET = range(0xD4, 0xDC)
OBJECT, RECORD, ITEM, ITEMS = range(0xDC, 0xE0)
CONSTANTS = {NONE: None, FALSE: False, TRUE: True}
SEQUENCES = {LIST: list, TUPLE: tuple, SET: set, FROZENSET: frozenset}
# The tags that hold their own count, by the tag that stands for the same type with a varint.
SHORT_TAGS = {
    STR: range(0x80, 0xA0),
    LIST: range(0xA0, 0xB0),
    DICT: range(0xB0, 0xC0),
    TUPLE: range(0xC0, 0xC8),
}
_LONG_TAG = {tag: (long, tag - tags[0]) for long, tags in SHORT_TAGS.items() for tag in tags}


class Row:
    """Reads the values of one row column, in order. `reader` is the frame's `Reader`."""

    def __init__(self, reader, column):
        self._reader = reader
        self._cursor = Cursor(reader.structure[: column.position], column.position - column.size)

    def value(self):
        cursor, reader = self._cursor, self._reader
        start = cursor.at
        tag, count = self._tag()
        if tag in SEQUENCES:
            return distinct(SEQUENCES[tag], [self.value() for _ in range(count)])
        if tag == DICT:
            keys = [self.scalar() for _ in range(count)]
            return distinct(dict, [(key, self.value()) for key in keys])
        if tag == OBJECT:
            flavor, name = cursor.byte(), self.scalar()
            check(flavor in (0, 2, 3, 4, 5) and type(name) is str)
            return reader.build_object(flavor, name, self.value())
        if tag == RECORD:
            return self._record(reader.column(self._position_before(start)), cursor.varint())
        if tag == ITEM:
            return reader.item(self._position_before(start), 0)
        if tag == ITEMS:
            position = self._position_before(start)
            return [reader.item(position, i) for i in range(cursor.varint())]
        return self._scalar(tag, count)

    def scalar(self):
        return self._scalar(*self._tag())

    def skip(self):
        """Moves past a value without building it or following its links."""
        for _ in range(scan_value(self._cursor)):
            self.skip()

    def _tag(self):
        self._reader.tags.add(self._cursor.data[self._cursor.at])
        return read_tag(self._cursor)

    def _scalar(self, tag, count):
        take = self._cursor.take
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 256
        if tag in CONSTANTS:
            return CONSTANTS[tag]
        if tag == FLOAT:
            return struct.unpack("<d", take(8))[0]
        if 0xCC <= tag <= 0xD3:
            return int.from_bytes(take(1 << tag % 4), "little", signed=tag >= 0xD0)
        return {STR: self._reader.text, BYTES: bytes, BYTEARRAY: bytearray}[tag](take(count))

    def _position_before(self, tag_position):
        position = self._cursor.position()
        check(48 <= position < tag_position)
        return position

    def _record(self, template, mask):
        check(template.kind == "row" and template.n % 2 == 0 and 2 <= template.n <= 130)
        width, row = template.n // 2 - 1, Row(self._reader, template)
        flavor, name = row._cursor.byte(), row.scalar()
        check(flavor in (3, 4) and type(name) is str and mask >> width == 0)
        names = [row.scalar() for _ in range(width)]
        defaults = [row._default() for _ in range(width)]
        fields = [(names[j], self.value() if mask >> j & 1 else defaults[j]) for j in range(width)]
        return self._reader.build_object(flavor, name, distinct(dict, fields))

    def _default(self):
        tag, count = self._tag()
        if tag != DICT and tag not in SEQUENCES:
            return self._scalar(tag, count)
        check(count == 0)
        return SEQUENCES.get(tag, dict)()


def read_tag(cursor):
    """A value's tag and, for a string or a container, its count. A short tag gives its long one."""
    tag = cursor.byte()
    if tag in _LONG_TAG:
        return _LONG_TAG[tag]
    return tag, cursor.varint() if STR <= tag <= FROZENSET else None


def scan_value(cursor):
    """Moves past a value's own fields, and returns how many values are nested directly in it."""
    tag, count = read_tag(cursor)
    if tag in (STR, BYTES, BYTEARRAY):
        cursor.take(count)
    elif FLOAT <= tag <= 0xD3:
        cursor.take(8 if tag == FLOAT else 1 << tag % 4)
    elif tag in SEQUENCES or tag == DICT:
        return 2 * count if tag == DICT else count
    elif tag == OBJECT:
        cursor.byte()
        return 2
    elif tag in (RECORD, ITEM, ITEMS):
        cursor.position()
        number = 0 if tag == ITEM else cursor.varint()
        return number.bit_count() if tag == RECORD else 0
    return 0
