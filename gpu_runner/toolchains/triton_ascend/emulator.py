"""Triton-Ascend with no NPU. Without CANN its compiler gets as far as laying out the on-chip buffers."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from gpu_runner.settings import interpret_triton
from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.triton import emulator as triton

emulate_launches = triton.emulate_launches
_LAST_STEP = "External hivmc run fails"
"""That program is CANN's, and everything before it has passed."""


def compile_launches(hardware: Hardware) -> None:
    interpret_triton(False)
    from triton.backends import backends

    stages = backends["ascend"].compiler.add_stages.__globals__
    package = importlib.util.find_spec("ascendnpuir")
    assert package and package.origin
    command = [str(Path(package.origin).parent / "bin" / "bishengir-compile"), "--target=Ascend910B3"]
    command += [f"--enable-{part}-compile=true" for part in ("hfusion", "hivm", "triton-kernel")]

    def laid_out(linalg: str, metadata: dict[str, Any], _: Any) -> bytes:
        """Returns the errors in place of a binary, since an autotuner would hide an exception."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.mlir").write_text(stages["_parse_linalg_metadata"](linalg, metadata)[0])
            options = [f"--enable-auto-multi-buffer={metadata['multibuffer']}", "kernel.mlir", "-o", "kernel"]
            done = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True, check=False)
        if not done.returncode or _LAST_STEP in done.stderr:
            return b""
        errors = [e for e in re.findall(r"error: (.*)", done.stderr) if "Failed to run" not in e]
        return (errors[0] if errors else f"exit status {done.returncode}").partition(" (possible")[0].encode()

    def checked(kernel: Any) -> dict[str, Any]:
        if failure := kernel.asm["npubin"]:
            raise RuntimeError(f"the compiler refuses {kernel.metadata.kernel_name}: {failure.decode()}")
        return {}

    stages["linalg_to_bin_enable_npu_compile_A2_A3"] = laid_out
    triton.compile_launches(hardware, checked)
