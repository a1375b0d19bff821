"""Writes the file of each new case, and never replaces one. In tests/: `python -m golden.add`."""

import pickle

import treepack
from golden import pickle_cases, store_cases
from golden.cases import CASES, PICKLED_CASES


def add(case):
    frame = treepack.pack(case.expected(), **case.options)
    case.path.parent.mkdir(exist_ok=True)
    with case.path.open("xb") as file:
        file.write(frame)


if __name__ == "__main__":
    from golden.adapter_cases import ADAPTER_CASES
    from golden.jax_cases import JAX_CASES
    from golden.library_cases import LIBRARY_CASES

    for case in CASES + PICKLED_CASES + ADAPTER_CASES + LIBRARY_CASES + JAX_CASES:
        if not case.path.exists():
            add(case)
            print("added", case.path)
    for name, (make, protocol) in pickle_cases.PICKLES.items():
        if not (path := pickle_cases.FOLDER / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(make(), protocol))
            print("added", path)
    store_cases.FOLDER.mkdir(exist_ok=True)
    for name, write in store_cases.STORES.items():
        if not (path := store_cases.FOLDER / name).exists():
            write(path)
            print("added", path)
