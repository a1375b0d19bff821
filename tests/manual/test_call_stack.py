"""No result depends on who the caller is: the package does not look at the call stack."""

import re

from support.pages import ROOT

FRAME_ACCESS = re.compile(
    r"\b(_getframe\w*|_current_frames|currentframe|getouterframes|inspect\.stack|walk_stack"
    r"|extract_stack|format_stack|f_back|f_code|f_locals|f_globals|co_name|co_qualname"
    r"|PyEval_GetFrame\w*|PyThreadState_GetFrame|PyFrame_\w+)\b"
)
# `multiprocessing` has no hook for a worker's launch, its exit, or a failed task. To report failed
# workers, a channel reads those from the frames of `multiprocessing` itself, never a user's.
WORKER_TRACKING = {
    f"python/treepack/channel/{name}.py" for name in ("_exiting", "_launching", "_tasks")
}


def test_only_a_channel_s_worker_tracking_reads_stack_frames():
    sources = [*ROOT.glob("python/treepack/**/*.py"), *ROOT.glob("src/**/*.rs")]
    readers = {
        path.relative_to(ROOT).as_posix()
        for path in sources
        if FRAME_ACCESS.search(path.read_text(encoding="utf-8"))
    }
    assert readers == WORKER_TRACKING
