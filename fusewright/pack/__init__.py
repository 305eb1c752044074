"""Turns kernels, or a whole model's export, into a package that needs only torch.

`fusewright.pack` names both this package and the function in `api`, so calling the package calls that function.
"""

import importlib
import sys
import types
from typing import Any


class _Callable(types.ModuleType):
    @property
    def __wrapped__(self) -> Any:
        """The function, under the name by which `inspect.signature` finds it."""
        return importlib.import_module(f"{__name__}.api").pack

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


sys.modules[__name__].__class__ = _Callable
