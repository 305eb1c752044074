"""A seccomp filter for what Landlock leaves open: sockets, other processes, and files' owners and modes."""

import ctypes
import errno
import os
import platform
import socket
import struct
from collections.abc import Iterable

from gpu_runner.sandbox.confinement import landlock
from gpu_runner.sandbox.confinement.libc import prctl

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""The supported architectures, with their AUDIT_ARCH values."""
# fmt: off
NUMBERS: dict[str, tuple[int, int | None]] = {
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "io_uring_setup": (425, 425),
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240), "pidfd_send_signal": (424, 424), "fcntl": (72, 25), "ioctl": (16, 29),
    "ptrace": (101, 117), "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "pidfd_getfd": (438, 438),
    "setpgid": (109, 154), "setsid": (112, 157), "prlimit64": (302, 261), "setpriority": (141, 140),
    "sched_setaffinity": (203, 122), "sched_setscheduler": (144, 119), "sched_setparam": (142, 118),
    "sched_setattr": (314, 274), "userfaultfd": (323, 282), "bpf": (321, 280), "perf_event_open": (298, 241),
    "keyctl": (250, 219), "add_key": (248, 217), "request_key": (249, 218), "unshare": (272, 97), "setns": (308, 268),
    "shmget": (29, 194), "shmat": (30, 196), "msgget": (68, 186), "semget": (64, 190), "truncate": (76, 45),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466),
}
"""Each system call's number on each of `MACHINES`."""
_REFUSED = (
    "connect", "io_uring_setup", "ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "userfaultfd", "bpf",
    "perf_event_open", "keyctl", "add_key", "request_key", "unshare", "setns", "shmget", "shmat", "msgget", "semget",
)
# fmt: on
_SET_SECCOMP, _MODE_FILTER = 22, 2
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_REFUSE, _PRETEND = _ERRNO | errno.EPERM, _ERRNO
_X32_CALLS = 0x40000000
_F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 8, 15, 0x8901, 0x8902

Instruction = tuple[int, int, int, int]
"""Classic BPF: the operation, the jumps if true and if false, and the operand."""


def works() -> bool:
    try:
        prctl(_SET_SECCOMP, _MODE_FILTER, None)
    except OSError as error:  # A kernel that has filters gets as far as reading the missing one.
        return error.errno == errno.EFAULT and platform.machine() in MACHINES
    return False


def restrict(landlock_abi: int) -> None:
    machine = platform.machine()
    program = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, MACHINES[machine]), *_answer(_REFUSE)]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32_CALLS), *_answer(_REFUSE)]
    for name, rule in _rules(landlock_abi).items():
        if (number := NUMBERS[name][list(MACHINES).index(machine)]) is not None:
            program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    program += _answer(_ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *instruction) for instruction in program))
    prctl(_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))


def _rules(landlock_abi: int) -> dict[str, list[Instruction]]:
    own = os.getpid()
    rules = dict.fromkeys(_REFUSED, _answer(_REFUSE))
    # CUDA opens a local socket as it starts. With no `connect` and no datagrams, one can reach nobody.
    connected = _when(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), _answer(_ALLOW), _REFUSE, mask=0xF)
    rules["socket"] = rules["socketpair"] = _when(0, [socket.AF_UNIX], connected, _REFUSE)
    # Build tools give up if these fail, so they are told that all went well. No process leaves the child's group.
    pretended = ["setpgid", "setsid", "setpriority", *(name for name in NUMBERS if "chmod" in name or "chown" in name)]
    rules |= dict.fromkeys(pretended, _answer(_PRETEND))
    rules |= {name: _when(0, (0, own), _answer(_ALLOW), _PRETEND) for name in NUMBERS if name.startswith("sched_")}
    rules |= {name: _answer(_ERRNO | errno.ENOTSUP) for name in NUMBERS if "xattr" in name}
    rules["prlimit64"] = _when(0, (0, own), _answer(_ALLOW), _REFUSE)
    if landlock_abi < landlock.TRUNCATE_ABI:
        rules["truncate"] = _answer(_REFUSE)
    if landlock_abi < landlock.SCOPE_ABI:
        for name in ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            rules[name] = _when(0, (0, own, -own), _answer(_ALLOW), _REFUSE)
        rules["pidfd_send_signal"] = _answer(_REFUSE)
        rules["fcntl"] = _when(1, (_F_SETOWN, _F_SETOWN_EX), _answer(_REFUSE), _ALLOW)
        rules["ioctl"] = _when(1, (_FIOSETOWN, _SIOCSPGRP), _answer(_REFUSE), _ALLOW)
    return rules


def _answer(action: int) -> list[Instruction]:
    return [(_RETURN, 0, 0, action)]


def _when(
    argument: int, values: Iterable[int], then: list[Instruction], otherwise: int, mask: int = 0xFFFFFFFF
) -> list[Instruction]:
    """Builds a test of an argument's low 32 bits, which is all that these calls read of it."""
    wanted = [value & mask for value in values]
    tests = [(_IF_EQUAL, len(wanted) - k, 0, value) for k, value in enumerate(wanted)]
    return [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument), (_AND, 0, 0, mask), *tests, *_answer(otherwise), *then]
