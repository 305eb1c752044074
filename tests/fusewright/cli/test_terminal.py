"""What commands and services print: users' text stays text, and neither Ctrl-C nor a closed pipe gives a traceback."""

import logging
import os
import subprocess
import sys

import pytest

from agent_runtime.bus.journal import RecentLog
from agent_runtime.contracts.messages import Optimize
from fusewright.cli import main
from fusewright.cli.tables import table
from fusewright.terminal import Terminal

NAME = "a\nFORGED \x1b[2J\r\u202e.py"


def is_harmless(printed):
    return "FORGED" in printed and not any(sign in printed for sign in ("\nFORGED", "\x1b", "\r", "\u202e"))


def test_a_files_name_cannot_forge_a_line_of_a_command(capsys, tmp_path):
    assert main(["verify", str(tmp_path / NAME), "kernel.py"]) == 2
    assert is_harmless(error := capsys.readouterr().err) and error.count("\n") == 1
    terminal = Terminal(as_json=False)
    terminal.log("runner", NAME)
    terminal.fail("InputError", f"{NAME} is wrong", None, table(["name"], [[NAME]]))
    assert all(map(is_harmless, capsys.readouterr()))
    assert is_harmless(Optimize(source="x", filename=NAME).problem().filename)


def test_nor_a_line_of_a_services_log():
    code = f"""
import logging
from agent_runtime.process import serve
def main():
    logging.info("reading %s", {NAME!r})
    raise ValueError({NAME!r})
serve(main)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()
    assert is_harmless(printed) and "Traceback" in printed
    assert len([line for line in printed.splitlines() if not line.startswith(" ")]) == 2
    (recent := RecentLog()).emit(logging.makeLogRecord({"msg": NAME, "levelname": "INFO"}))
    assert is_harmless(recent.taken()[0].text)


# The first is imported by every command, and the second only once `up` has begun.
@pytest.mark.parametrize("module", ["pydantic", "orchestrator.fleet.local_stack"])
def test_ctrl_c_during_an_import_gives_no_traceback(module, tmp_path):
    code = f"""
import runpy, signal, sys
def interrupt(event, given):
    if event == "import" and given[0] == {module!r}:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            raise ImportError("as an extension module would") from error
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
runpy.run_module("fusewright", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", code, "up", "--data", tmp_path], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (130, b"error: interrupted\n")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_a_command_quietly(flags, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        command = [sys.executable, "-m", "fusewright", "agents", str(tmp_path), *flags]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
