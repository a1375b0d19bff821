"""The native module's calls into the Python package are all in src/callbacks.rs."""

import importlib
import re

from support.pages import ROOT

SOURCE = ROOT / "src"


def test_no_other_rust_file_names_a_python_module():
    named = set()
    for path in SOURCE.rglob("*.rs"):
        # `module =` is the module that a native class reports as its own.
        code = re.sub(r'//.*|module = "[\w.]+"', "", path.read_text(encoding="utf-8"))
        if path != SOURCE / "callbacks.rs":
            named.update(re.findall(r'(?:"|import_exception!\()(treepack(?:\.\w+)*)[",]', code))
    assert named == {"treepack.errors"}


def test_every_callback_exists():
    code = (SOURCE / "callbacks.rs").read_text(encoding="utf-8")
    callbacks = re.findall(r'"(treepack[\w.]*)",\s*"(\w+)"', code)
    assert len(callbacks) == code.count("lookup!(") > 0
    for module, name in callbacks:
        assert hasattr(importlib.import_module(module), name), f"{module}.{name}"
