"""Read and tokenise files in several processes, and count the tokens in the main one.

Usage: parallel_reader.py [FOLDER], by default Python's own standard library.
"""

import multiprocessing
import re
import sys
import sysconfig
import time
import zlib
from pathlib import Path

import numpy as np

import treepack

READERS = 2
VOCABULARY = 1 << 16


def tokenise(line):
    words = re.findall(rb"\w+", line)
    return np.array([zlib.crc32(word) % VOCABULARY for word in words], np.int32)


def read(paths, channel):
    # If this block raises or the process is killed, the loop in `main` raises too.
    with channel.producer():
        for path in paths:
            lines = [tokenise(line) for line in path.read_bytes().splitlines()]
            channel.put({"path": path, "lines": lines})


def main(folder=None):
    paths = sorted(Path(folder or sysconfig.get_path("stdlib")).glob("*.py"))
    began, files, lines, tokens = time.perf_counter(), 0, 0, 0
    with treepack.Channel(producers=READERS) as channel:
        readers = [
            multiprocessing.Process(target=read, args=(paths[n::READERS], channel), daemon=True)
            for n in range(READERS)
        ]
        for reader in readers:
            reader.start()
        # Each line is a view into shared memory. The loop ends when every reader has finished.
        for document in channel:
            files += 1
            lines += len(document["lines"])
            tokens += sum(line.size for line in document["lines"])
        for reader in readers:
            reader.join()
    seconds = time.perf_counter() - began
    print(f"{files} files, {lines} lines, {tokens} tokens in {seconds:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
