"""Landlock: which files a process can open, and from ABI 6 whom it can signal. Names follow linux/landlock.h."""

import os
import stat
import struct
from collections.abc import Sequence

from gpu_runner.sandbox.confinement.libc import system_call

TRUNCATE_ABI, SCOPE_ABI = 3, 6
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_RULE_PATH_BENEATH = _CREATE_RULESET_VERSION = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 1 << 1, 1 << 2, 1 << 3
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE, _IOCTL_DEV = 1 << 6, 1 << 11, 1 << 14, 1 << 15
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15}
_TCP_BIND_AND_CONNECT = _ABSTRACT_SOCKETS_AND_SIGNALS = 0b11


def abi() -> int:
    """Returns Landlock's ABI version, or 0 where the kernel lacks it or a container engine hides it."""
    try:
        return system_call("syscall", _CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0


def restrict(abi: int, readable: Sequence[str], writable: Sequence[str]) -> None:
    every_right = (1 << _RIGHTS_BY_ABI.get(abi, 16)) - 1
    handled = struct.pack(
        "=QQQ",
        every_right,
        _TCP_BIND_AND_CONNECT if abi >= 4 else 0,
        _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= SCOPE_ABI else 0,
    )
    ruleset = system_call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in readable:
            _allow(ruleset, path, _EXECUTE | _READ_FILE | _READ_DIR)
        for path in writable:
            _allow(ruleset, path, every_right & ~(_MAKE_CHAR | _MAKE_BLOCK))
        system_call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= _ON_FILES
    system_call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    # A rule holds an inode, and procfs makes a new one for an entry that nobody keeps open.
    if not path.startswith("/proc"):
        os.close(descriptor)
