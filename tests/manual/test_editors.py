"""What editors and type checkers see. They read the source and the stub, and import nothing."""

import ast
import inspect
import subprocess
import sys

import pytest

import treepack
from support.pages import ROOT
from treepack import _native

OBJECTS = [name for name in treepack.__all__ if name != "HEADER_SIZE"]
METHODS = [
    f"{name}.{member}"
    for name in OBJECTS
    if isinstance(cls := getattr(treepack, name), type) and not issubclass(cls, Exception)
    for member in dir(cls)
    if not member.startswith("_")
]


def script(expression):
    jedi = pytest.importorskip("jedi", reason="the emulated platforms install no development tools")
    project, environment = jedi.Project(ROOT / "python"), jedi.InterpreterEnvironment()
    return jedi.Script(f"import treepack\n{expression}", project=project, environment=environment)


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("name", OBJECTS + METHODS)
def test_hover_shows_the_docstring_that_help_shows(name):
    if sys.platform != "linux" and name.startswith(("Channel.", "Broadcast.", "Subscription.")):
        pytest.skip("the native methods of channels need Linux")
    owner, _, member = name.partition(".")
    value = getattr(treepack, owner)
    expected = inspect.getdoc(getattr(value, member) if member else value)
    definitions = script(f"treepack.{name}").goto(follow_imports=True, prefer_stubs=True)
    assert expected
    assert [words(found.docstring(raw=True)) for found in definitions] == [words(expected)]


@pytest.mark.parametrize("name", ["pack", "pack_into", "pack_parts", "unpack"])
def test_the_stub_spells_out_each_option_and_its_default(name):
    stub = ast.parse((ROOT / "python/treepack/_native.pyi").read_text(encoding="utf-8"))
    (arguments,) = (node.args for node in stub.body if getattr(node, "name", None) == name)
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    parameters = inspect.signature(getattr(_native, name)).parameters.values()
    assert {keyword.arg: ast.literal_eval(default) for keyword, default in pairs} == {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def test_mypy_knows_each_name_and_refuses_a_misspelled_one(tmp_path):
    pytest.importorskip("mypy")
    names = [*treepack.__all__, "cuda.pack_async", "msgpack.dumps", "torch.collate", "__version__"]
    lines = [
        "import treepack",
        "treepack.upack(b'')",
        "treepack.pack(1, cheksum=True)",
        "treepack.save(1, 'path', cheksum=True)",
        "reader: treepack.Subscription = treepack.Broadcast().subscribe()",
        *(f"treepack.{name}" for name in names),
    ]
    program = tmp_path / "program.py"
    program.write_text("\n".join(lines))
    # With the project's settings, mypy does not spend a minute on torch.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line.partition("program.py:")[2] for line in output.splitlines() if "error:" in line]
    assert [error.partition(":")[0] for error in errors] == ["2", "3", "4"], output
    assert 'has no attribute "upack"' in errors[0]
