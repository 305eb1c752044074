"""An exported forward pass, and any backward pass, as plain data."""

from typing import Any

from agent_runtime.contracts.base import Contract

GRAPH_VERSION = 2
DRAWS_KEYS = "aten.randint.low"
"""A graph that trains asks PyTorch for dropout's keys with this, so that they follow `torch.manual_seed`."""
Size = int | str
"""A number, or a polynomial in the graph's symbols such as `2*batch + 1`."""


class Symbol(Contract):
    """A dynamic size, and the range over which the graph holds."""

    name: str
    example: int
    least: int
    most: int | None = None
    hinted: bool = False
    """Whether the problem asked for it."""
    pinned: bool = False
    """Whether the size is really `example`, which is also `most`. It is a symbol only so that an emulator can check the
    same code at smaller sizes, and a kernel takes it as a compile-time constant."""
    formula: str | None = None
    """A Python expression for it, in the call's arguments and earlier symbols. Without one, it is read off a shape."""
    other: int | None = None
    """For a batch that the graph's conditions restrict, another value that they admit."""

    @property
    def is_batch(self) -> bool:
        """Whether it is a leading dimension that export found to be free."""
        return not (self.hinted or self.pinned or self.formula)


class Value(Contract):
    name: str
    dtype: str
    shape: tuple[Size, ...]
    device: str | None = None
    """This is set only if it is not the graph's."""


class Input(Contract):
    """A tensor that `forward` reads: an argument, a parameter, a buffer or a constant."""

    value: Value
    access: str
    """The Python expression that yields it inside `forward`."""
    strides: tuple[Size, ...] | None = None
    """This is None for a contiguous tensor."""
    is_argument: bool = False
    requires_grad: bool = False
    """Whether the kernel serves a call that needs its gradient."""

    @property
    def is_parameter(self) -> bool:
        """The export marks a parameter's name with one `@`, and a buffer's with two."""
        return self.value.name.count("@") == 1

    @property
    def is_buffer(self) -> bool:
        return self.value.name.count("@") == 2


class Node(Contract):
    """One ATen call. `args` follows the operator's schema, with defaults filled in.

    Anything JSON cannot say is a one-key object: `{"tensor": name}`, `{"size": polynomial}`,
    `{"float": "-inf"}`, `{"torch": "float32"}` or `{"device": "cpu"}`.
    """

    op: str
    args: dict[str, Any]
    keywords: tuple[str, ...] = ()
    """The arguments that can only be passed by name."""
    results: tuple[Value | None, ...]
    returns_many: bool = False
    line: int | None = None
    file: str | None = None
    """The file that `line` is in, unless that is the problem's own."""

    @property
    def overwrites(self) -> bool:
        """Whether it writes at indices that it is given, without adding to what is there."""
        is_scatter = self.op.startswith(("aten.index_copy.", "aten.index_put.", "aten.scatter.src"))
        return is_scatter and not self.args.get("accumulate")


class Alias(Contract):
    """An output that is a view of an input or of another output, and so has no memory of its own."""

    base: str | int
    """An input's name, or an output's position."""
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    is_base: bool
    """Whether the output is that very tensor."""


class Training(Contract):
    """What makes a graph the forward half of an `autograd.Function`. Numbers are positions among its outputs."""

    results: tuple[int, ...]
    """The outputs that the Function returns. The others are only saved."""
    assignments: dict[str, int] = {}
    """Inputs that the reference changes in place where autograd records it, and the result that each ends with."""
    saved: dict[str, str | int]
    """For each of the backward graph's inputs that is saved, the forward graph's input or output that it is."""
    upstream: dict[str, int]
    """For each of the backward graph's inputs that is an upstream gradient, the output that it belongs to."""
    gradients: dict[str, int]
    """For each input that has a gradient, its position among the backward graph's outputs."""
    flags: dict[int, str] = {}
    """If there are several results, a symbol for each that has a gradient. It is 2 if the loss used it, and else 1."""
    sources: dict[str, tuple[int, ...]] = {}
    """For each input that reaches only some of those results, which."""
    exported_nodes: tuple[Node, ...] = ()
    exported_outputs: tuple[str, ...] = ()
    """The forward pass as it was exported without gradients, by which a kept kernel is found in a larger graph."""
    backward: "Graph"
    """Its only symbols are the flags. `Graph.backward` adds the forward graph's."""


class Signature(Contract):
    """How a kernel declares the parameters of `forward` and passes them on, as Python text."""

    declared: str
    """Such as `a, b, mask=None, *, eps=1e-06`. A default that cannot be printed is `...`."""
    unpacking: str = ""
    """If a parameter's name would hide one that the kernel uses, a statement that binds the call to other names."""
    passed: str
    """Such as `a, b, mask, eps=eps`."""
    given: tuple[tuple[str, str], ...]
    """The parameters that the example call gave, each after what passes it: nothing, `eps=`, `*` or `**`."""


class Graph(Contract):
    version: int = 1
    """A graph older than `GRAPH_VERSION` lacks what a kernel needs, so the runner exports the problem again."""
    device: str
    symbols: tuple[Symbol, ...]
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    returns: str
    """What `forward` returns, as a Python expression with `{0}`, `{1}`, ... for the outputs."""
    aliases: dict[int, Alias] = {}
    """The key is the output's position."""
    orders: dict[int, tuple[int, ...]] = {}
    """For each other output that is not contiguous, its axes from the outermost in memory to the innermost."""
    updates: dict[str, str] = {}
    """Inputs that the reference changes in place, and the value each ends with."""
    owns_inputs: bool = False
    """Whether a call lets go of each input after its last use, as a backward graph does of what was saved for it."""
    is_forward_half: bool = False
    """Whether it is the forward graph of a training step under torch.compile. A kernel's has `training` instead."""
    parameters: tuple[str, ...] | None
    """The names that `forward`'s parameters have in the kernel, or None if it takes `*args, **kwargs`."""
    signature: Signature | None = None
    """This is None if the names say it all."""
    is_function: bool = False
    """Whether the module only calls a function, which is its `function`."""
    assumptions: tuple[str, ...] = ()
    """Python conditions on all that the export took as constant: scalar arguments, modes, settings."""
    size_conditions: tuple[str, ...] = ()
    """Python conditions on the symbols, beyond their ranges: PyTorch's guards on branches and on divisibility."""
    init_args: str | None = None
    """`repr` of the constructor's arguments, bound by name."""
    variants: tuple["Graph", ...] = ()
    """Further graphs, for sizes that the problem claims and this graph cannot describe."""
    framework: str = "torch"
    namespace: dict[str, str] = {}
    """The problem's globals. A module, class or function has the dotted name under which it can be imported."""
    training: Training | None = None

    @property
    def backward(self) -> "Graph | None":
        if not self.training:
            return None
        return self.training.backward.model_copy(update={"symbols": self.symbols + self.training.backward.symbols})

    @property
    def trains(self) -> bool:
        """Whether it serves calls that need gradients. An outline may, and has no backward graph."""
        return any(given.requires_grad for given in self.inputs)

    @property
    def passed(self) -> str:
        """The arguments with which a method of the kernel passes its call on."""
        if self.signature:
            return self.signature.passed
        return "*args, **kwargs" if self.parameters is None else ", ".join(self.parameters)

    @property
    def passed_as_in_example(self) -> str:
        """The same for a call that the guards admit, without the defaults that the example call left out."""
        return ", ".join(map("".join, self.signature.given)) if self.signature else self.passed

    def head(self, method: str) -> list[str]:
        """Returns the first line of a method that takes what `forward` does, and any that its body starts with."""
        declared, unpacking = (
            (self.signature.declared, self.signature.unpacking) if self.signature else (self.passed, "")
        )
        return [f"def {method}({', '.join(filter(None, ['self', declared]))}):", *filter(None, [unpacking])]

    def on(self, device: str) -> "Graph":
        """Returns the same graph for another device than the one that it was exported on."""
        if device == self.device:
            return self
        text = self._saving_contiguously().model_dump_json()
        text = text.replace(f'"device":"{self.device}"', f'"device":"{device}"')
        return Graph.model_validate_json(text.replace(f"device='{self.device}'", f"device='{device}'"))

    def _saving_contiguously(self) -> "Graph":
        """Images are saved channels-last for a CPU's own convolutions. The library's results are contiguous."""
        if not (own := self.training) or not any(node.op == "aten.convolution.default" for node in self.nodes):
            return self
        shared = {*own.results, *self.aliases, *(alias.base for alias in self.aliases.values())}
        last = {k for k, order in self.orders.items() if order in ((0, 2, 1), (0, 2, 3, 1)) and k not in shared}
        turned = {name for name, source in own.saved.items() if source in last}
        inputs = [i.model_copy(update={"strides": None}) if i.value.name in turned else i for i in own.backward.inputs]
        training = own.model_copy(update={"backward": own.backward.model_copy(update={"inputs": tuple(inputs)})})
        orders = {k: order for k, order in self.orders.items() if k not in map(own.saved.get, turned)}
        return self.model_copy(update={"orders": orders, "training": training})

    def other_batches(self) -> tuple[dict[int, int], ...]:
        """Returns the leading sizes, by argument, that test the claim to serve any batch: the least, and an odd one."""
        shapes = [given.value.shape for given in self.inputs if given.is_argument]
        free = [symbol for symbol in self.symbols if symbol.is_batch]
        own = {s.name: s.example for s in free}
        least = {s.name: s.least for s in free}
        at_one = [tuple(1 if size in own else size for size in shape) for shape in shapes]
        if any([i.value.shape for i in variant.inputs if i.is_argument] == at_one for variant in self.variants):
            least = dict.fromkeys(own, 1)
        odd = {s.name: min((s.example + 1) | 1, s.most or 2**62) for s in free}
        # A larger batch repeats rows, and which of two writes to one index wins is undefined.
        if any(node.overwrites for node in self.nodes):
            odd = {s.name: max((s.example - 2) | 1, s.least) for s in free}
        odd |= {s.name: s.other for s in free if s.other}
        return tuple(
            {k: sizes[str(shape[0])] for k, shape in enumerate(shapes) if shape and shape[0] in own}
            for sizes in (least, odd)
            if sizes != own
        )
