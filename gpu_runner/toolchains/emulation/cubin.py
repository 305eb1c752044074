"""Reads a kernel's resource usage from a cubin, which is an ELF file. The toolkit's reader is not always installed."""

import struct
from typing import NamedTuple

_REGISTERS, _STACK_BYTES = 0x2F, 0x11
"""The attributes EIATTR_REGCOUNT and EIATTR_FRAME_SIZE."""
_SIZED = 4
_RESERVED_SHARED_BYTES = 1024
"""From sm_90 on, the system's own part is counted in with a kernel's."""


class Usage(NamedTuple):
    registers: int | None
    spilled_bytes: int
    static_shared_bytes: int


def usage(cubin: bytes, kernel: str) -> Usage:
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_bytes, count, names = struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + k * entry_bytes) for k in range(count)]

    def text(at: int) -> str:
        return cubin[at : cubin.index(0, at)].decode(errors="replace")

    sections = {text(headers[names][1] + name): (start, size) for name, start, size in headers}
    attributes: dict[int, int] = {}
    at, size = sections[".nv.info"]
    end = at + size
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, at)
        if form == _SIZED and attribute in (_REGISTERS, _STACK_BYTES):
            symbol, value = struct.unpack_from("<II", cubin, at + 4)
            (name,) = struct.unpack_from("<I", cubin, sections[".symtab"][0] + 24 * symbol)
            if text(sections[".strtab"][0] + name) == kernel:
                attributes[attribute] = value
        at += 4 + length if form == _SIZED else 4
    shared = sections.get(f".nv.shared.{kernel}", (0, 0))[1]
    if ".nv.shared.reserved.0" in sections:
        shared -= _RESERVED_SHARED_BYTES
    return Usage(attributes.get(_REGISTERS), attributes.get(_STACK_BYTES, 0), max(shared, 0))
