"""URLs of file systems that need no server. tests/integrations has the object store."""

import os
import shutil
import sys
import zipfile

import fsspec
import pytest

import treepack
from dataset.samples import assert_holds, write
from files.trees import sample
from support.compare import assert_same
from treepack import Dataset, UnpackError
from treepack._io import threads


@pytest.fixture
def folder():
    yield (url := f"memory://{os.urandom(4).hex()}")
    files = fsspec.filesystem("memory")
    if files.exists(url):
        files.rm(url, recursive=True)


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_save_load_and_view(folder, compress):
    treepack.save({"tree": sample(), "step": 7}, url := f"{folder}/a b.tpk", compress=compress)
    assert_same(treepack.load(url)["tree"], sample())
    assert_same(treepack.load(url.encode(), mmap=True)["tree"], sample())
    assert treepack.view(url)["step"] == 7
    assert len(fsspec.filesystem("memory").ls(folder)) == 1
    with pytest.raises(UnpackError, match="max_size"):
        treepack.load(url, max_size=20)


def test_an_upload_that_fails_half_way_leaves_the_old_file(folder, monkeypatch):
    def put_half(files, local, target):
        files.pipe_file(target, b"half")
        raise PermissionError("over quota")

    treepack.save("old", url := f"{folder}/a.tpk")
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "put_file", put_half)
    with pytest.raises(PermissionError, match=f"over quota: '{url}'"):
        treepack.save("new", url)
    assert treepack.load(url) == "old"
    assert len(fsspec.filesystem("memory").ls(folder)) == 1


def test_a_dataset_joined_with_a_local_one(folder, tmp_path):
    write(folder, range(200), shard_bytes=5000)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(folder, [])
    write(tmp_path / "local", range(200, 210))
    data = Dataset([folder, tmp_path / "local"], cache=tmp_path / "cache")
    assert_holds(data, range(210))
    assert data.take([209, 0])["id"].tolist() == [209, 0]


@pytest.mark.skipif(sys.platform == "win32", reason="no local file can have such a name")
def test_names_are_not_patterns(folder, tmp_path):
    for value, name in enumerate(["a1.tpk", "a[1].tpk", "a*.tpk", "[b]/a?.tpk"]):
        treepack.save(value, url := f"{folder}/{name}")
        assert treepack.load(url) == value
    assert treepack.load(f"{folder}/a1.tpk") == 0
    write(f"{folder}/data[1]", range(50), "a*[2]")
    assert_holds(Dataset(f"{folder}/data[1]", cache=tmp_path), range(50))


def test_two_saves_with_one_time_of_modification_have_two_copies(folder, tmp_path, monkeypatch):
    cls = type(fsspec.filesystem("memory"))
    info = cls.info
    monkeypatch.setattr(cls, "info", lambda *given, **named: info(*given, **named) | {"mtime": 1})
    for samples in ["a", "b"], ["c", "d"]:
        treepack.save(samples, url := f"{folder}/list.tpk")
        assert list(Dataset(url, cache=tmp_path)) == samples


@pytest.mark.parametrize("name", ["a.jsonl", "a.b.jsonl.gz"])
def test_convert_goes_by_a_remote_file_s_extension(folder, tmp_path, cli, name):
    with fsspec.open(url := f"{folder}/{name}", "wb", compression="infer") as file:
        file.write(b'"one"\n2\n')
    assert cli("convert", url, tmp_path / "data").status == 0
    assert list(Dataset(tmp_path / "data")) == ["one", 2]


def test_a_cache_that_is_no_folder(folder, tmp_path):
    (tmp_path / "file").touch()
    data = Dataset(write(folder, range(5)), cache=tmp_path / "file")
    with pytest.raises(OSError, match=f"in the cache .*{data.shards[0]}"):
        data[0]


def test_a_shard_that_has_been_read_is_not_fetched_ahead(folder, tmp_path, monkeypatch):
    data, late = Dataset(write(folder, range(5)), cache=tmp_path / "cache"), []
    monkeypatch.setattr(threads, "start", lambda *call: late.append(call))
    assert_holds(data, range(5))
    shutil.rmtree(tmp_path / "cache")
    [(function, argument)] = late
    function(argument)
    assert not (tmp_path / "cache").exists()


def test_a_chained_url(tmp_path):
    write(tmp_path / "data", range(50))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in (tmp_path / "data").iterdir():
            archive.write(path, f"inner/{path.name}")
    url = f"zip://inner::file://{tmp_path / 'all.zip'}"
    assert_holds(Dataset(url, cache=tmp_path / "cache"), range(50))


def test_a_file_url_is_a_local_path(tmp_path):
    treepack.save(1, f"file://{tmp_path / 'a.tpk'}")
    assert treepack.load(tmp_path / "a.tpk", storage_options={"unused": 1}) == 1


def test_bad_arguments(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call, error, cause in [
        (lambda: treepack.load(f"{folder}/a"), FileNotFoundError, f"{folder}/a"),
        (lambda: Dataset(folder), FileNotFoundError, folder),
        (lambda: treepack.save(1, f"{folder}/"), FileNotFoundError, "names no file"),
        (lambda: treepack.save(1, "unheard-of://a/b"), OSError, "not known: unheard-of"),
        (lambda: treepack.Writer(f"simplecache::{folder}"), OSError, "keep old content"),
        (lambda: treepack.save(1, f"local://{tmp_path}"), IsADirectoryError, "local://"),
        (lambda: treepack.load(folder, storage_options="key"), TypeError, "is a dict"),
        (lambda: Dataset(folder, cache=folder), ValueError, "local folder"),
        (lambda: Dataset(folder, cache_bytes=0), ValueError, "cache_bytes must be at least 1"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=r"\.\[remote\]"):
        treepack.save(1, f"{folder}/a")
    assert not os.listdir()
