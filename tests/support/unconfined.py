"""Runs a command as on a kernel without Landlock or seccomp, by making their system calls fail as they do there."""

import sys

_WITHOUT = """
import ctypes, errno, os, platform, struct, sys
from gpu_runner.sandbox.confinement.libc import prctl

LOAD, IF_EQUAL, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
CREATE_RULESET, PRCTL, SET_SECCOMP = 444, {"x86_64": 157, "aarch64": 167}[platform.machine()], 22
program = [(LOAD, 0, 0, 0)]
if "Landlock" in sys.argv[1]:
    program += [(IF_EQUAL, 0, 1, CREATE_RULESET), (RETURN, 0, 0, FAIL | errno.ENOSYS)]
if "seccomp" in sys.argv[1]:
    program += [(IF_EQUAL, 0, 3, PRCTL), (LOAD, 0, 0, 16), (IF_EQUAL, 0, 1, SET_SECCOMP)]
    program += [(RETURN, 0, 0, FAIL | errno.EINVAL)]
program += [(RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in program))
prctl(38, 1)
prctl(SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)))
os.execvp(sys.argv[2], sys.argv[2:])
"""


def on_a_system_without(lacking, *command):
    return [sys.executable, "-c", _WITHOUT, lacking, *command]
