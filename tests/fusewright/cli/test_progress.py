"""Long work is not silent, and its lines are short."""

import queue

from agent_runtime.text import LONGEST_LINE
from fusewright.terminal import Narrator, Terminal


def test_a_silence_is_broken_with_what_is_being_done_even_in_a_suite(monkeypatch):
    monkeypatch.setattr("fusewright.terminal.QUIET_S", 0.01)
    lines, terminal = queue.SimpleQueue(), Terminal(as_json=False)
    terminal.subject, terminal.log = "[1/2] relu", lambda _, line: lines.put(line)
    with terminal.narrator:
        terminal.progress("repeating calls")
        line = lines.get(timeout=60)
    assert line.startswith("still working: [1/2] relu repeating calls (")


def test_an_overlong_line_keeps_its_start_and_its_end(capsys):
    lines, text = [], f"the cause {'x' * 5000} what to do"
    Narrator(lines.append).say(text)
    Terminal(as_json=False).fail("InputError", text)
    for line in (*lines, capsys.readouterr().err.strip()):
        assert len(line) <= LONGEST_LINE and "the cause" in line and line.endswith("what to do")
