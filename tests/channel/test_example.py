import subprocess
import sys

from support.pages import ROOT


def run_reader(folder):
    command = [sys.executable, ROOT / "examples" / "parallel_reader.py", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_reader_counts_every_file(tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.py").write_text("one two\n\nthree\n")
    assert run_reader(tmp_path).stdout.startswith("5 files, 15 lines, 15 tokens")


def test_a_readers_error_stops_the_main_process(tmp_path):
    (tmp_path / "folder.py").mkdir()
    result = run_reader(tmp_path)
    assert result.returncode == 1
    # The reader prints its own traceback at the same time, which may come between these.
    assert "ProducerError" in result.stderr and "a producer (pid" in result.stderr
