"""The base class of every DSL's toolchain."""

from abc import ABC, abstractmethod

from gpu_runner.compiler.backends.base import Support


class Dsl(ABC):
    name: str
    device: str
    """The torch device type that its kernels run on."""
    targets: tuple[str, ...] = ()
    """The hardware that its kernels can be compiled for in that hardware's absence. The first is the default."""
    emulator = False
    """Whether its folder has an emulator.py, which takes the place of that hardware."""

    def recognises(self, source: str) -> bool:
        """Returns whether a kernel's text looks like this language. C++, the default on a CPU, has no such look."""
        return False

    def likely_causes(self, source: str) -> list[str]:
        """Returns the mistakes in a kernel's text that would explain wrong values on the hardware."""
        return []

    @abstractmethod
    def toolchain(self, native: bool) -> dict[str, str]:
        """Returns its tools' versions. If one is missing, raises an `UndecidedError` that says what to install."""

    def prepare(self, source: str, lasting: str, builds: str) -> None:
        """Builds in `lasting` what kernels like this one can share, and offers it in the job's own `builds`. It runs in
        the supervisor, before an emulation or the workbench's builds, so it must not compile or run the kernel."""
        return

    def support(self, code: str) -> Support:
        """Returns the builder that must go in front of an LLM's `code`, so that kernel.py stands alone."""
        return Support()

    @abstractmethod
    def needs(self, code: str) -> str:
        """Words what an LLM's `code` needs in order to build and run, for the header of kernel.py."""

    def precondition(self, code: str) -> str:
        """Returns a statement that raises wherever the code would build and then crash. `support` defines its names."""
        return ""
