"""Says why a guard refused a call. Everything below the imports is copied into kernel.py."""

import ast
import contextlib
import re
from typing import Any, cast


class _GuardReport:
    """Runs the text of one variant's guard again, a condition at a time, and words those that fail.

    Each difference has a distance, so that the nearest variant can be chosen. `_is_plain_call()` has held by now.
    """

    def __init__(self, lines: list[str], names: dict[str, Any]) -> None:
        *assignments, last = ast.parse("\n".join(lines)).body
        self.names, self.paths = dict(names), dict[str, str]()
        self.differences: list[tuple[float, str]] = []
        missing = [text for statement in assignments if (text := self.assign(statement))]
        self.check(cast(ast.Assign, last).value)
        self.differences += [(20, text) for text in missing]
        self.distance = sum(distance for distance, _ in self.differences)

    def assign(self, statement: Any) -> str:
        name = ast.unparse(statement.targets[0])
        self.paths[name] = self.path(statement.value)
        try:
            self.names[name] = self.value(statement.value)
        except Exception as error:  # noqa: BLE001  The call may hold anything.
            self.names.pop(name, None)
            return "" if isinstance(error, NameError) else f"{self.paths[name]} is missing"
        return ""

    def value(self, node: Any) -> Any:
        return eval(ast.unparse(node), self.names)

    def path(self, node: Any) -> str:
        """Prints an expression as the model's author would write it."""
        text = re.sub(r"(?<![\w.'])\w+(?![\w'])", lambda word: self.paths.get(word[0], word[0]), ast.unparse(node))
        text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
        text = re.sub(r"(?:globals_*\(\)|(?:type_*\()?self[\w.)\[\]'-]*\.__globals__)\['(\w+)'\]", r"\1", text)
        text = re.sub(r"_module_*\('([\w.]+)'\)(?:\.__dict__\['(\w+)'\])?", r"\1.\2", text).replace("..", ".")
        return re.sub(r"type_*\((self[\w.]*)\)(?:\.__mro__\[-?\d+\])?\.", r"\1.", text).rstrip(".")

    @staticmethod
    def shown(value: Any) -> str:
        if hasattr(value, "dtype") and getattr(value, "ndim", None):
            return "a tensor"
        text = " ".join(repr(value).split())
        return text if len(text) <= 60 else f"a {type(value).__name__}" if text[0] == "<" else text[:57] + "..."

    def check(self, node: Any) -> None:
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
            for part in node.values:
                self.check(part)
            return
        called = ast.unparse(node.func).rstrip("_") if isinstance(node, ast.Call) else ""
        try:
            if called == "_fits":
                self.check_tensor(self.value(node.func), *node.args)
            elif self.value(node):
                return
            elif isinstance(node, ast.BoolOp):
                self.check(node.values[0])
            elif isinstance(node, ast.Compare):
                self.differences.append(self.comparison(node))
            else:
                self.differences.append((1, self.failure(called, node)))
        except NameError:  # It depends on something that is reported as missing.
            return
        except Exception as error:  # noqa: BLE001  The call may hold anything.
            self.differences.append((1, f"`{self.path(node)[:80]}` fails with {error!r:.80}"))

    def check_tensor(self, fits: Any, given: Any, dtype: Any, shape: Any, strides: Any = None) -> None:
        path, tensor, wanted = self.path(given), self.value(given), self.value(dtype)
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
            self.differences.append((20, f"{path} is {self.shown(tensor)}, expected a tensor"))
            return
        found, dims = list(tensor.shape), list(map(ast.unparse, shape.elts))
        said, known = f"{path} has shape {found}, expected [{', '.join(dims)}]", len(self.differences)
        if str(tensor.dtype).lower() != str(wanted):
            self.differences.append((1, f"{path} has dtype {tensor.dtype}, expected {wanted}"))
        if len(found) != len(dims):
            self.differences.append((10, said))
            return
        for size, dim, expected in zip(found, shape.elts, self.value(shape), strict=True):
            if size != expected:
                self.differences.append((self.gap(size, expected), said + self.where(dim)))
        layout = strides and self.value(strides)
        with contextlib.suppress(AssertionError, AttributeError, RuntimeError):  # The kernel's device may be absent.
            if len(self.differences) > known or fits(tensor, wanted, tuple(found), layout):
                return
        self.differences.append((1, self.unfit(path, tensor, layout)))

    def unfit(self, path: str, tensor: Any, strides: Any) -> str:
        """Words what is wrong with a tensor that has the right dtype and shape."""
        found = f"a {type(tensor).__name__} with strides of {getattr(tensor, 'strides', '?')} bytes"
        return f"{path} is {found}, expected a plain array {f'with strides {strides}' if strides else 'in C order'}"

    @staticmethod
    def gap(found: int, expected: int) -> float:
        return 1 + abs(found - expected) / (abs(found) + abs(expected) + 1) / 2

    def where(self, node: Any) -> str:
        """Gives the values of the sizes in an expression, and what each was read from."""
        sizes = dict.fromkeys(n.id for n in ast.walk(node) if isinstance(n, ast.Name) and n.id in self.paths)
        known = [f"{n} = {self.paths[n]} = {self.names[n]}" for n in sizes if type(self.names[n]) is int]
        return f", where {' and '.join(known)}" if known else ""

    def comparison(self, node: Any) -> tuple[float, str]:
        left, operator, right = node.left, type(node.ops[0]), node.comparators[0]
        if operator is ast.LtE and isinstance(left, ast.Constant):
            least, size, most = self.value(left), self.value(right), [self.value(each) for each in node.comparators[1:]]
            expected = f"{least} to {most[0]}" if most else f"at least {least}"
            gap = self.gap(size, least if size < least else most[0])
            return gap, f"{self.path(right)} is {size}, expected {expected}"
        if operator in (ast.In, ast.NotIn):
            owner = re.sub(r"^vars_*\((.*)\)$", r"\1", self.path(right))
            return 1, f"{owner} {'lacks' if operator is ast.In else 'now has'} {self.path(left)}"
        if operator not in (ast.Eq, ast.Is) or isinstance(left, ast.BinOp):
            return 1, f"`{ast.unparse(node) if self.where(node) else self.path(node)}` does not hold{self.where(node)}"
        if isinstance(left, ast.Call) and ast.unparse(left.func).rstrip("_") == "type":
            return 2, self.retyped(left.args[0], self.path(right))
        if ast.unparse(left) == "len(args)":
            return 20, f"this call has {self.value(left)} positional argument(s), expected {self.path(right)}"
        found = self.value(left)
        distance = 20 if self.shown(found) == "a tensor" and self.value(right) is None else 1
        return distance, f"{self.path(left)} is {self.shown(found)}, expected {self.path(right)[:60]}"

    def retyped(self, node: Any, expected: str) -> str:
        found = self.value(node)
        return f"{self.path(node)} is {self.shown(found)}, of type {type(found).__name__}, expected {expected}"

    def failure(self, called: str, node: Any) -> str:
        """Words a condition that is no comparison."""
        text, first = ast.unparse(node), node.args[0] if called and node.args else None
        if called == "_equals":
            found, expected = map(self.value, node.args)
            return f"{self.path(first)} is {self.shown(found)}, expected {self.shown(expected)}"
        if called == "isinstance":
            return self.retyped(first, self.path(node.args[1]))
        if called == "_is":
            return self.replaced(self.path(first), self.value(first), self.value(node.args[1]))
        if asked := re.fullmatch(r"(not )?hasattr_*\((.*), ('\w+')\)", self.path(node)):
            return f"{asked[2]} {'now has' if asked[1] else 'lacks'} {asked[3]}"
        if text == "self._built_alike":
            name, (found, expected) = next(iter(self.names["self"]._other_arguments.items()))
            return f"the constructor's argument {name} is {found:.60}, expected {expected:.60}"
        if text == "not kwargs":
            return f"this call passes {', '.join(self.names['kwargs'])} by keyword, expected positional arguments"
        return f"`{self.path(node)[:120]}` does not hold{self.where(node)}"

    def replaced(self, path: str, thing: Any, name: str) -> str:
        expected = name.split()[0]
        if (found := getattr(thing, "__name__", self.shown(thing))) == expected.rpartition(".")[2]:
            return f"the code of {path} is not what the kernel was made from"
        return f"{path} is {found}, expected {expected}"
