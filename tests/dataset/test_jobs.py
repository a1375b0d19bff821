"""Jobs of many parts: names that meet, reruns, order, and readers beside writers."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dataset.samples import assert_holds, sample, write
from treepack import Dataset, UnpackError, Writer
from treepack.dataset import _attempt


@pytest.fixture(params=["small folder", "large folder"])
def folder(request, tmp_path, monkeypatch):
    """In a large folder, a writer that is alone lists nothing."""
    if request.param == "large folder":
        monkeypatch.setattr(_attempt, "_SMALL_FOLDER", 1)
    return tmp_path


def job(folder, numbers, **options):
    for number in numbers:
        write(folder, [number], f"part-{number}", **options)
    return folder


def test_a_finished_part_is_replaced_only_when_asked(folder):
    before = sorted(write(folder, range(100), shard_bytes=4000).iterdir())
    with pytest.raises(FileExistsError, match="'data' is finished.*overwrite=True"):
        Writer(folder)
    assert sorted(folder.iterdir()) == before
    assert_holds(Dataset(write(folder, [7], overwrite=True)), [7])
    assert len(os.listdir(folder)) == 2


def test_a_read_only_part_is_not_replaced(tmp_path):
    (write(tmp_path, [1]) / "data.done").chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        Writer(tmp_path, overwrite=True)
    assert_holds(Dataset(tmp_path), [1])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_of_two_attempts_the_first_to_close_finishes(folder, overwrite, first):
    writers = []
    for start in 0, 100:
        writers.append(Writer(folder, shard_bytes=4000, overwrite=overwrite))
        writers[-1].extend(map(sample, range(start, start + 100)))
    writers[first].close()
    with pytest.raises(FileExistsError, match="'data'"):
        writers[1 - first].close()
    assert_holds(data := Dataset(folder), range(100 * first, 100 * first + 100))
    assert len(os.listdir(folder)) == len(data.shards) + 1


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("count", [2, 4])
def test_attempts_of_one_name_at_once(folder, monkeypatch, count, overwrite, has_links):
    def attempt(path, start):
        barrier.wait()
        try:
            write(path, range(start, start + 50), shard_bytes=2000, overwrite=overwrite)
        except FileExistsError:
            return None
        return start

    def no_link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
        monkeypatch.setattr(os, "access", lambda path, *_, **__: path != "/proc/self/fd")
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        for path in (folder / str(it) for it in range(15)):
            finished = set(pool.map(attempt, [path] * count, range(0, 400, 100))) - {None}
            assert len(finished) == 1 or (finished and (overwrite or not has_links))
            start = (data := Dataset(path))[0]["id"]
            assert start in finished
            assert_holds(data, range(start, start + 50))
            assert sorted(map(str, path.glob("*.tpk"))) == data.shards


def test_retries_keep_the_shards_of_one_other_attempt_at_most(folder):
    for count in 30, 90, 60, 10:
        Writer(folder, shard_bytes=1).extend(map(sample, range(count)))
    assert len(list(folder.glob("*.tpk"))) == 90 + 10
    assert_holds(Dataset(folder, partial=True), range(90))
    assert_holds(Dataset(write(folder, [5])), [5])
    assert len(os.listdir(folder)) == 2


def test_a_writer_that_is_killed_as_it_cleans_up_has_finished(folder, monkeypatch):
    Writer(folder, shard_bytes=1).append(1)
    with monkeypatch.context() as patch:
        patch.setattr(_attempt.Attempt, "clean_up", lambda _: None)
        write(folder, [2])
    assert_holds(Dataset(folder), [2])
    assert_holds(Dataset(write(folder, [3], overwrite=True)), [3])
    assert len(os.listdir(folder)) == 2


def test_a_retry_mends_a_folder_that_was_copied_without_its_hidden_files(folder):
    Writer(folder, shard_bytes=1).append(1)
    (folder / ".data.attempts").unlink()
    assert_holds(Dataset(write(folder, [2])), [2])


def test_a_removed_folder_is_named(tmp_path):
    writer = Writer(tmp_path / "train")
    os.rename(tmp_path / "train", tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="train"):
        writer.close()


def test_parts_are_in_natural_order(tmp_path):
    names = ["2", "10", "a", "a2b9", "a2b10", "a10", "part-02", "part-2", "part-10", "part-x"]
    for index, name in reversed(list(enumerate(names))):
        write(tmp_path, [index], name)
    assert_holds(Dataset(tmp_path), range(len(names)))


@pytest.mark.parametrize("before", [8, None])
def test_a_rerun_with_fewer_parts_names_the_stale_ones(tmp_path, before):
    job(job(tmp_path, range(8), parts=before), [7], parts=before, overwrite=True)
    job(tmp_path, range(4), parts=4, overwrite=True)
    with pytest.raises(UnpackError, match="stale parts: 'part-4', 'part-5', 'part-6', 'part-7', w"):
        Dataset(tmp_path)
    for path in tmp_path.glob("part-[4-7].*"):
        path.unlink()
    assert_holds(Dataset(tmp_path), range(4))


def test_a_rerun_that_left_an_old_part_is_not_whole(tmp_path):
    job(job(tmp_path, range(2), parts=2), [0, 2], parts=3, overwrite=True)
    with pytest.raises(UnpackError, match="stale parts: 'part-1'"):
        Dataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["part-0", "part-2"], "2 of the job's 4 parts never began .missing: 'part-1', 'part-3'."),
        (["r001", "r002", "r004"], "missing: 'r003'"),
        (["00-of-4", "01-of-4", "03-of-4"], "missing: '02-of-4'"),
        (["north", "south"], "there are only 'north', 'south'"),
        (list("abcde"), "the job has 4 parts, and there are 5"),
    ],
)
def test_another_number_of_parts_is_named(tmp_path, names, words):
    for index, name in enumerate(names):
        write(tmp_path, [index], name, parts=4)
    with pytest.raises(UnpackError, match=words):
        Dataset(tmp_path)
    assert_holds(Dataset(tmp_path, partial=True), range(len(names)))


def test_a_partial_read_gives_the_old_part_or_the_new(tmp_path):
    def replace():
        for start in range(100, 6000, 100):
            write(tmp_path, range(start, start + 60), shard_bytes=2000, overwrite=True)

    write(tmp_path, range(60), shard_bytes=2000)
    with ThreadPoolExecutor(1) as pool:
        replacing, starts = pool.submit(replace), set()
        while not replacing.done():
            data = Dataset(tmp_path, partial=True)
            ids = [it["id"] for it in data]
            assert ids == data.column("id").tolist() == list(range(ids[0], ids[0] + 60))
            starts.add(ids[0])
        replacing.result()
    assert len(starts) > 1


def test_a_part_that_is_replaced_just_after_the_folder_was_listed(tmp_path, monkeypatch):
    def list_and_replace(path):
        monkeypatch.undo()
        files = os.listdir(path)
        writer.close()
        return files

    write(tmp_path, range(60), shard_bytes=2000)
    writer = Writer(tmp_path, overwrite=True)
    writer.extend(map(sample, range(100, 160)))
    monkeypatch.setattr(os, "listdir", list_and_replace)
    assert_holds(Dataset(tmp_path, partial=True), range(100, 160))


def test_a_writer_s_work_does_not_grow_with_the_folder(tmp_path, monkeypatch):
    for number in range(3000):
        (tmp_path / f"other-{number}.done").touch()
    monkeypatch.setattr(os, "listdir", lambda _: pytest.fail("the whole folder was listed"))
    for overwrite in False, True:
        write(tmp_path, range(100), shard_bytes=4000, overwrite=overwrite)
    monkeypatch.undo()
    for path in tmp_path.glob("other-*"):
        path.unlink()
    assert_holds(data := Dataset(tmp_path), range(100))
    assert len(os.listdir(tmp_path)) == len(data.shards) + 1
