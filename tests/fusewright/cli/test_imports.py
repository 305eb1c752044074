"""What the command line loads before it knows its command."""

import subprocess
import sys


def test_the_command_line_starts_without_torch():
    """The stack's own containers have none, and importing it takes seconds."""
    code = "import sys, fusewright.cli.dispatching; print({'torch', 'numpy', 'triton'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
