"""The generator's Python helpers, which hand-written code gets by naming them."""

import ast
import re
from collections.abc import Collection

from gpu_runner.compiler.backends import autograd, triton
from gpu_runner.compiler.backends.base import Support
from gpu_runner.compiler.backends.namespace import unbound_names
from gpu_runner.compiler.passes import freezing

_IN_ANY_DSL = {"_laid_out": autograd.HELPERS, "_ONLY_ONCE": autograd.HELPERS}
_BY_DSL = {"cpp": {"_freeze": freezing.HELPERS}, "triton": triton.HELPERS}
_IMPORTS = {"ctypes": "import ctypes", "weakref": "import weakref", **triton.IMPORTS}


def python_helpers(code: str, dsl: str, taken: Collection[str] = ()) -> Support:
    """Returns the helpers that the code uses and does not define. A name that is `taken` means the problem's own."""
    table = _IN_ANY_DSL | _BY_DSL.get(dsl, {})
    tree, found = ast.parse(code), list[str]()
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    wanted = unbound_names(tree).difference(taken)
    while missing := [text for name, text in table.items() if name in wanted - defined and text not in found]:
        found += dict.fromkeys(missing)
        wanted |= unbound_names(ast.parse("\n".join(missing)))
    definitions = "\n\n\n".join(found)
    return Support(
        tuple(line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\b", definitions)), definitions
    )
