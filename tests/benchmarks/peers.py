"""Other codecs, each set up in its fastest form that gives one buffer and restores arrays."""

import functools
import pickle
import struct
from collections.abc import Callable
from typing import NamedTuple

import msgpack
import msgpack_numpy
import msgspec
import numpy as np
import ormsgpack
import pyarrow as pa
import pyfory
import safetensors.numpy
import srsly

from benchmarks.workloads import WITHOUT_ARRAYS


class Codec(NamedTuple):
    pack: Callable
    unpack: Callable


MSGPACK_NUMPY = Codec(
    functools.partial(msgpack.packb, default=msgpack_numpy.encode),
    functools.partial(msgpack.unpackb, object_hook=msgpack_numpy.decode, strict_map_key=False),
)


def peers_for(workload):
    """Every peer that can carry the workload, by name."""
    peers = {
        "msgpack": MSGPACK_NUMPY,
        "srsly": Codec(srsly.msgpack_dumps, srsly.msgpack_loads),
        "pickle5": Codec(functools.partial(pickle.dumps, protocol=5), pickle.loads),
        "pickle5-oob": Codec(_pickle_out_of_band, _unpickle_out_of_band),
        "msgspec": _msgspec_with_arrays(),
    }
    # It has no unsigned 64-bit ints.
    if workload != "vectors":
        peers["fory"] = _fory()
    if workload in WITHOUT_ARRAYS:
        peers["msgpack"] = Codec(msgpack.packb, msgpack.unpackb)
        peers["ormsgpack"] = Codec(ormsgpack.packb, ormsgpack.unpackb)
    if workload == "weights":
        peers["safetensors"] = Codec(safetensors.numpy.save, safetensors.numpy.load)
    if workload == "ragged":
        peers["arrow"] = Codec(_to_arrow_stream, _from_arrow_stream)
    return peers


def everyday_peers(torch, classes):
    """The general peers. Some refuse a tree, or give back another."""
    return {
        "pickle5": Codec(functools.partial(pickle.dumps, protocol=5), pickle.loads),
        "pickle5-oob": Codec(_pickle_out_of_band, _unpickle_out_of_band),
        "msgspec": _msgspec_with_tensors(torch),
        "ormsgpack": Codec(ormsgpack.packb, ormsgpack.unpackb),
        "fory": _fory(classes),
    }


def typed_msgspec(torch, schema):
    """msgspec told what to expect. Its hook gets an array as a dtype, a shape and a view."""

    def encode_array(value):
        array = value if type(value) is np.ndarray else value.numpy()
        return array.dtype.str, array.shape, msgspec.msgpack.Ext(1, array.data)

    def decode_array(cls, fields):
        dtype, shape, data = fields
        array = np.ndarray(shape, dtype, data)
        return array if cls is np.ndarray else torch.from_numpy(array.copy())

    decoder = msgspec.msgpack.Decoder(schema, dec_hook=decode_array, ext_hook=lambda _, view: view)
    return Codec(msgspec.msgpack.Encoder(enc_hook=encode_array).encode, decoder.decode)


def _fory(classes=()):
    fory = pyfory.Fory(xlang=False, ref=False, strict=False)
    for cls in classes:
        fory.register(cls)
    return Codec(fory.serialize, fory.deserialize)


def _pickle_out_of_band(tree):
    """A count, the size of each part, then the pickle and its buffers."""
    buffers = []
    parts = [pickle.dumps(tree, protocol=5, buffer_callback=buffers.append)]
    parts += [buffer.raw() for buffer in buffers]
    return b"".join([struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)), *parts])


def _unpickle_out_of_band(data):
    data = memoryview(data)
    (count,) = struct.unpack_from("<Q", data)
    start, parts = 8 * (count + 1), []
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        parts.append(data[start : start + size])
        start += size
    return pickle.loads(parts[0], buffers=parts[1:])


def _msgspec_with_arrays():
    """Arrays as an extension type, decoded as views."""
    encoder = msgspec.msgpack.Encoder()
    decoder = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], memoryview])

    def encode_array(array):
        fields = array.dtype.str, array.shape, array.data if array.size else b""
        return msgspec.msgpack.Ext(1, encoder.encode(fields))

    def decode_array(_code, payload):
        dtype, shape, data = decoder.decode(payload)
        return np.ndarray(shape, dtype, data)

    return Codec(
        msgspec.msgpack.Encoder(enc_hook=encode_array).encode,
        msgspec.msgpack.Decoder(ext_hook=decode_array).decode,
    )


def _msgspec_with_tensors(torch):
    """As above, with strided arrays gathered, and tensors as a second type on writable memory."""
    encoder = msgspec.msgpack.Encoder()
    decoder = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], memoryview])

    def encode_array(value):
        code, array = (2, value.numpy()) if type(value) is torch.Tensor else (1, value)
        data = np.ascontiguousarray(array).data
        return msgspec.msgpack.Ext(code, encoder.encode((array.dtype.str, array.shape, data)))

    def decode_array(code, payload):
        dtype, shape, data = decoder.decode(payload)
        array = np.ndarray(shape, dtype, data)
        return array if code == 1 else torch.from_numpy(array.copy())

    return Codec(
        msgspec.msgpack.Encoder(enc_hook=encode_array).encode,
        msgspec.msgpack.Decoder(ext_hook=decode_array).decode,
    )


def _to_arrow_stream(columns):
    names = [str(index) for index in range(len(columns))]
    batch = pa.record_batch([pa.array(column) for column in columns], names=names)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _from_arrow_stream(buffer):
    batch = pa.ipc.open_stream(buffer).read_next_batch()
    return [list(column.to_numpy(zero_copy_only=False)) for column in batch.columns]
