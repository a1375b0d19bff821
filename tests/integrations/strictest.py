"""Each library's own strictest comparison, and what that leaves out."""

import datetime

import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import torch
from PIL import Image
from scipy import sparse
from tensordict import NonTensorData, NonTensorStack, TensorDict

from support.compare import assert_same

_EXACT = {"check_exact": True}
_EXACT_PANDAS = {"check_exact": True, "check_index_type": True, "check_freq": True}


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    match expected:
        case dict() if type(expected) is dict:
            assert list(actual) == list(expected)
            assert_identical(list(actual.values()), list(expected.values()))
        case list():
            for pair in zip(actual, expected, strict=True):
                assert_identical(*pair)
        case pd.DataFrame():
            pd.testing.assert_frame_equal(actual, expected, check_column_type=True, **_EXACT_PANDAS)
            assert actual.attrs == expected.attrs
        case pd.Series():
            pd.testing.assert_series_equal(actual, expected, **_EXACT_PANDAS)
        case pd.Index():
            pd.testing.assert_index_equal(actual, expected, exact=True)
            assert getattr(actual, "freq", None) == getattr(expected, "freq", None)
        case pd.api.extensions.ExtensionArray():
            pd.testing.assert_extension_array_equal(actual, expected, **_EXACT)
        case pd.Timestamp() | pd.Timedelta():
            assert (actual, actual.unit, repr(actual)) == (expected, expected.unit, repr(expected))
        case pa.Table() | pa.RecordBatch():
            assert actual.equals(expected, check_metadata=True)
        case pa.Schema():
            assert actual.equals(expected, check_metadata=True)
        case pa.Array() | pa.ChunkedArray():
            assert actual.type == expected.type and actual.equals(expected)
        case pd.api.extensions.ExtensionDtype() | pd.offsets.BaseOffset() | datetime.tzinfo():
            assert actual == expected
        case torch.Generator():
            assert actual.get_state().equal(expected.get_state())
        case NonTensorStack():
            assert (actual.tolist(), actual.names) == (expected.tolist(), expected.names)
        case pl.DataFrame():
            polars.testing.assert_frame_equal(actual, expected, **_EXACT)
        case pl.Series():
            polars.testing.assert_series_equal(actual, expected, **_EXACT)
        case sparse.sparray() | sparse.spmatrix():
            assert (actual.shape, actual.nnz) == (expected.shape, expected.nnz)
            ours, theirs = actual.tocoo(), expected.tocoo()
            assert_same((ours.coords, ours.data), (theirs.coords, theirs.data))
            for name in "indices", "indptr", "offsets", "coords":
                assert_same(getattr(actual, name, None), getattr(expected, name, None))
        case Image.Image():
            assert actual == expected
            assert actual.getpalette("RGBA") == expected.getpalette("RGBA")
        case TensorDict():
            for name in "batch_size", "names", "device", "is_locked":
                assert getattr(actual, name) == getattr(expected, name)
            assert_identical(dict(actual.items()), dict(expected.items()))
        case NonTensorData():
            assert (actual.data, actual.batch_size) == (expected.data, expected.batch_size)
        case torch.Tensor():
            assert (actual.layout, actual.requires_grad) == (
                expected.layout,
                expected.requires_grad,
            )
            assert expected.is_nested or vars(actual) == vars(expected)
            if expected.is_sparse:
                assert actual.is_coalesced() == expected.is_coalesced()
            pair = [
                it.unbind() if it.is_nested else it for it in (actual.detach(), expected.detach())
            ]
            torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)
        case _:
            assert_same(actual, expected)
