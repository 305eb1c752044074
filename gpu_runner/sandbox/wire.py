"""Messages between the supervisor and a child: a JSON header, then raw tensor bytes. Nothing is ever unpickled."""

import json
import socket
import struct
from collections.abc import Callable
from typing import Any

import torch

from gpu_runner.problem.memory import dtype_name, memory_of, span
from gpu_runner.sandbox.protocol import ProtocolError

MAX_HEADER_BYTES = 64_000_000
_STAGE_BYTES = 4 << 20
_RELAYED = ("inputs", "state")
"""The supervisor only passes on these parts of a case, so they stay in the host's memory, through which they travel."""


class Wire:
    """Carries JSON values, tuples, tensors, dtypes and devices. Tensors arrive on `device` with their strides."""

    def __init__(
        self, link: socket.socket, device: str, max_bytes: int, waiting: Callable[[], None] = lambda: None
    ) -> None:
        self.link, self.device, self.max_bytes = link, device, max_bytes
        self._waiting = waiting
        self._stage = bytearray(_STAGE_BYTES)

    def send(self, message: Any) -> None:
        tensors: list[torch.Tensor] = []
        header = json.dumps(_encode(message, tensors)).encode()
        # Copied out first: a failure after the header has gone would leave half a message.
        runs = [_bytes_of(tensor) for tensor in tensors]
        self._write(memoryview(struct.pack("<Q", len(header)) + header))
        stage = torch.frombuffer(self._stage, dtype=torch.uint8)
        for run in runs:
            for piece in run.split(_STAGE_BYTES):
                self._write((piece if piece.is_cpu else stage[: len(piece)].copy_(piece)).numpy().data)

    def receive(self) -> Any:
        (length,) = struct.unpack("<Q", self._read(memoryview(bytearray(8))))
        if length > MAX_HEADER_BYTES:
            raise ProtocolError("an oversized header")
        header = self._read(memoryview(bytearray(length)))
        try:
            return self._decode(json.loads(bytes(header)), self.device)
        except torch.OutOfMemoryError:  # That is no fault of the sender's.
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, RuntimeError) as error:
            raise ProtocolError(str(error)) from None

    def _decode(self, value: Any, device: str) -> Any:
        match value:
            case list():
                return [self._decode(item, device) for item in value]
            case {"tuple": list(items)}:
                return tuple(self._decode(items, device))
            case {"dict": list(pairs)}:
                is_case = {"expected", *_RELAYED} <= {key for key, _ in pairs if isinstance(key, str)}
                places = ("cpu" if is_case and key in _RELAYED else device for key, _ in pairs)
                return dict(map(self._decode, pairs, places))
            case {"dtype": str(name)}:
                return _dtype(name)
            case {"device": str(name)}:
                return torch.device(name)
            case {"tensor": [dtype, shape, strides]}:
                return self._tensor(_dtype(dtype), shape, strides, device)
        return value

    def _tensor(self, dtype: torch.dtype, shape: list[int], strides: list[int], device: str) -> torch.Tensor:
        size = span(shape, strides) * dtype.itemsize
        if not 0 <= size <= self.max_bytes:
            raise ProtocolError("a tensor larger than the memory limit")
        run = torch.empty(size, dtype=torch.uint8, device=device)
        for piece in run.split(_STAGE_BYTES) if size else ():
            if piece.is_cpu:
                self._read(piece.numpy().data)
            else:
                piece.copy_(torch.frombuffer(self._read(memoryview(self._stage)[: len(piece)]), dtype=torch.uint8))
        return (run.view(dtype) if size else run.to(dtype)).as_strided(shape, strides)

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[self.link.send(data) :]
            except TimeoutError:
                self._waiting()

    def _read(self, into: memoryview) -> memoryview:
        rest = into
        while rest:
            try:
                count = self.link.recv_into(rest)
            except TimeoutError:
                self._waiting()
                continue
            if not count:
                raise EOFError
            rest = rest[count:]
        return into


def _encode(value: Any, tensors: list[torch.Tensor]) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_encode(item, tensors) for item in value]
        case tuple():
            return {"tuple": _encode(list(value), tensors)}
        case dict():
            return {"dict": _encode([list(pair) for pair in value.items()], tensors)}
        case torch.dtype():
            return {"dtype": dtype_name(value)}
        case torch.device():
            return {"device": str(value)}
        case torch.Tensor() if value.layout is torch.strided:
            tensors.append(value)
            return {"tensor": [dtype_name(value.dtype), list(value.shape), list(value.stride())]}
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    raise TypeError(f"a value of type {type(value).__name__} cannot be passed between processes")


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ProtocolError(f"unknown dtype {name!r}")
    return dtype


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    run = memory_of(tensor).resolve_conj().resolve_neg()
    return run.view(torch.uint8) if len(run) else torch.empty(0, dtype=torch.uint8)
