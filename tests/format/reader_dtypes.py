"""The dtype descriptions of docs/format.md."""

import ml_dtypes
import numpy as np

from format.reader_cursor import check

PLAIN = dict(enumerate(
    ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
     "float32", "float64", "complex64", "complex128", "longlong", "ulonglong", "bfloat16",
     "complex32", "bcomplex32", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz",
     "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
     "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "float4_e2m1fn_x2", "int1", "int2", "int4",
     "uint1", "uint2", "uint4", "float8_e5m3fnu"],
    start=1,
))  # fmt: skip
UNITS = ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as", "generic"]
# This machine's long double, told by its bits of mantissa.
LONG_DOUBLE = {52: 0, 63: 1, 112: 2, 105: 3}[np.finfo(np.longdouble).nmant]


def read_dtype(cursor, is_field=False):
    byte = cursor.byte()
    dtype = _little_endian(byte & 0x7F, cursor, is_field)
    return dtype.newbyteorder(">") if byte > 0x80 and byte - 0x80 < 102 else dtype


def _little_endian(code, cursor, is_field):
    match code:
        case 96 | 97:
            check(cursor.byte() == LONG_DOUBLE)
            return np.dtype("gG"[code - 96])
        case 98 | 99:
            unit, multiple = UNITS[cursor.byte()], cursor.varint()
            return np.dtype(
                "Mm"[code - 98] + ("8" if unit == "generic" else f"8[{multiple}{unit}]")
            )
        case 100 | 101 | 102:
            return np.dtype(f"{'SUV'[code - 100]}{cursor.varint()}")
        case 103:
            return _structured(cursor)
        case 104:
            check(is_field)
            shape = tuple(cursor.varint() for _ in range(cursor.byte()))
            return np.dtype((read_dtype(cursor, is_field), shape))
        case 31:
            return np.dtype("u1")
        case _:
            return np.dtype(PLAIN[code] if code < 17 else getattr(ml_dtypes, PLAIN[code]))


def _structured(cursor):
    flags, itemsize = cursor.byte(), cursor.varint()
    fields = {"names": [], "titles": [], "offsets": [], "formats": []}
    for _ in range(cursor.varint()):
        fields["names"].append(cursor.text())
        fields["titles"].append(cursor.text() if cursor.byte() else None)
        fields["offsets"].append(cursor.varint())
        fields["formats"].append(read_dtype(cursor, is_field=True))
    dtype = np.dtype({**fields, "itemsize": itemsize}, align=bool(flags & 1))
    return np.dtype((np.record, dtype)) if flags & 2 else dtype
