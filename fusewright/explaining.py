"""`fusewright.explain`. It is apart from the back end, so that importing the package does not import torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright.backend.explanation import Explanation


def explain(compiled: Any, /, *args: Any, **kwargs: Any) -> "Explanation":
    """Time each kernel that `torch.compile(model, backend="fusewright")` made, and say what was left to PyTorch.

    `compiled` is what torch.compile returned, or a model whose `forward` or layers were compiled. It must have been
    called. With further arguments, it is called once more on those, and only the graphs of that call are reported.
    Print the result for a table, or write its `html()` to a file. Raises `InputError`.
    """
    from fusewright.backend.explain import explanation_of

    return explanation_of(compiled, args, kwargs)
