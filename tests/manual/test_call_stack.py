"""No result depends on who the caller is: the package does not look at the call stack."""

import re

from support.pages import ROOT

STACK_ACCESS = re.compile(
    r"\b(_getframe\w*|_current_frames|currentframe|getouterframes|inspect\.stack|walk_stack"
    r"|extract_stack|format_stack|co_name|co_qualname"
    r"|PyEval_GetFrame\w*|PyThreadState_GetFrame|PyFrame_\w+)\b"
)
FRAME_FIELDS = re.compile(r"\b(f_back|f_code|f_locals|f_globals)\b")


def files_with(pattern):
    sources = [*ROOT.glob("python/treepack/**/*.py"), *ROOT.glob("src/**/*.rs")]
    return {
        path.relative_to(ROOT).as_posix()
        for path in sources
        if pattern.search(path.read_text(encoding="utf-8"))
    }


def test_nothing_reads_the_call_stack():
    assert files_with(STACK_ACCESS) == set()


def test_one_file_reads_frames():
    """It reads only the first frame of a failure's traceback, to see who caught the exception."""
    assert files_with(FRAME_FIELDS) == {"python/treepack/channel/_python_internals.py"}
