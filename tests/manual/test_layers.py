"""Imports point one way, in both languages, as docs/architecture.md says."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from support.pages import ROOT

# From the bottom up. A module imports its own layer's modules, or those of a lower one.
LAYERS = [
    {"errors", "_native", "_options"},
    {"_arrays", "ragged", "_types", "_libraries", "registry", "_refusals"},
    {"codec", "_io"},
    {"dataset", "packed", "channel", "cuda", "_executor"},
    {"msgpack", "torch"},
    {""},
    {"cli", "__main__"},
]


def python_imports():
    package = ROOT / "python/treepack"
    files = {
        ".".join(path.relative_to(package).with_suffix("").parts)
        .removesuffix("__init__")
        .rstrip("."): path
        for path in package.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    graph = {}
    for module, path in files.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
        own = [name.partition(".")[2] for name in names if name.split(".")[0] == "treepack"]
        graph[module] = {name if name in files else name.rpartition(".")[0] for name in own}
    return graph


def rust_imports(source):
    files = {
        tuple(
            part
            for part in path.relative_to(source).with_suffix("").parts
            if part not in ("mod", "lib")
        ): re.sub(r"//.*", "", path.read_text(encoding="utf-8"))
        for path in source.rglob("*.rs")
        if "tests" not in path.parts[len(source.parts) :]
    }

    def paths(text):
        for start, rest in re.findall(r"\buse (\w+)::([^;]+);", text):
            *steps, group = re.split(r"::(?![^{]*})", rest)
            for name in re.findall(r"(?:^\{|,|^)\s*([\w:]+)", group):
                yield start, *steps, *name.split("::")
        for path in re.findall(r"(?<!use )\b(?:crate|super)(?:::\w+)+", text):
            yield tuple(path.split("::"))

    def resolve(module, path):
        """The file that defines what `path` names, past any re-export."""
        if path[0] not in ("crate", "super") and (*module, path[0]) not in files:
            return None
        for step in path:
            if step in ("crate", "super"):
                module = module[:-1] if step == "super" else ()
            elif (*module, step) in files:
                module = (*module, step)
            else:
                exports = paths("".join(re.findall(r"pub use [^;]+;", files[module])))
                return next((resolve(module, it) for it in exports if it[-1] == step), module)
        return module

    def uses(module):
        text = re.sub(r"pub use [^;]+;", "", files[module])
        # What a re-exporting module stands for is found by name, where it is used.
        return {resolve(module, path) for path in paths(text) if "tests" not in path} - {
            None,
            module,
        }

    return {module: uses(module) for module in files}


def test_python_imports_point_down():
    def layer(module):
        return next(at for at, names in enumerate(LAYERS) if module.partition(".")[0] in names)

    graph = python_imports()
    assert graph["codec._view"] >= {"ragged", "_native"}
    assert [(low, high) for low in graph for high in graph[low] if layer(high) > layer(low)] == []
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("crate", [".", "crates/treepack-format", "crates/treepack-shm"])
def test_rust_imports_make_no_circle(crate):
    graph = rust_imports(ROOT / crate / "src")
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_importing_the_package_imports_no_extra():
    script = "import sys, treepack; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"tqdm", "torch", "cupy", "msgpack", "pyarrow", "ml_dtypes"} & {*loaded}
    assert not {"attr", "msgspec", "pydantic", "pandas", "polars", "scipy", "PIL"} & {*loaded}
    assert not {"jax", "tensordict", "fractions", "argparse", "numpy.random"} & {*loaded}
    assert "treepack.dataset" not in loaded
