"""Clients of object stores, on their own local stores."""

import obstore
import pytest
from cloudpathlib.local import LocalS3Client
from obstore.store import MemoryStore

import treepack
from files.trees import large, sample
from support.compare import assert_same


@pytest.mark.parametrize("checksum", [True, False])
def test_obstore_keeps_the_buffers_that_it_is_given(checksum):
    store, trees = MemoryStore(), [sample(), large(size=12 << 20)]
    with obstore.open_writer(store, "log.tpk") as file:
        for tree in trees:
            treepack.write(tree, file, checksum=checksum)
        trees[1]["steps"][:] = 0
    entries = treepack.iter_read(obstore.open_reader(store, "log.tpk"))
    assert_same(list(entries), [sample(), large(size=12 << 20)])


def test_a_cloud_path_is_refused_and_its_open_file_works(tmp_path):
    client = LocalS3Client(local_storage_dir=tmp_path / "s3", local_cache_dir=tmp_path / "cache")
    path = client.CloudPath("s3://bucket/tree.tpk")
    for call in lambda: treepack.save(1, path), lambda: treepack.Writer(path.parent):
        with pytest.raises(ValueError, match="is a URL"):
            call()
    assert not [it for it in tmp_path.rglob("*") if it.is_file()]
    with path.open("wb") as file:
        treepack.write(sample(), file)
    assert_same(treepack.load(tmp_path / "s3/bucket/tree.tpk"), sample())
