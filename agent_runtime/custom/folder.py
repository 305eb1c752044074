"""Finds out which agents a folder defines, without running any of its code."""

import ast
import contextlib
import importlib.util
from pathlib import Path

from agent_runtime.builtin import check_own_name
from agent_runtime.bundle import Listing
from agent_runtime.core.cards import card_of, read_card, read_text
from agent_runtime.errors import InputError

_NOT_CARDS = ("readme.md", "agents.md", "license.md", "changelog.md")


def listed(folder: Path) -> Listing:
    """Lists the agents of the cards and Python files at the folder's top. A card that a file loads is that file's."""
    paths = sorted(path for path in folder.glob("*") if path.is_file() and path.name[0] not in "._#")
    files: dict[str, str] = {}
    faults, taken = {}, {path.parent / skill for path in paths for skill in _skills(path)}
    for path in sorted(paths, key=lambda path: path.suffix.lower() != ".py"):
        try:
            for name in _names(path, taken):
                if files.setdefault(name, path.name) != path.name:
                    raise InputError(f"{path}: name: {name} is already defined in {files[name]}")
        except InputError as error:
            faults[path.name] = str(error)
    return Listing(files=files, faults=faults)


def _skills(path: Path) -> list[str]:
    """Returns the files that an agent has as skills, which are therefore not cards."""
    with contextlib.suppress(InputError):
        if path.suffix.lower() == ".md":
            return list(read_card(path).skills)
        given = [word.value for call in _definitions(path) for word in call.keywords if word.arg == "skills"]
        return [text for value in given for node in ast.walk(value) if (text := _literal(node))]
    return []


def _names(path: Path, taken: set[Path]) -> list[str]:
    if path.suffix.lower() == ".md" and path.name.lower() not in _NOT_CARDS and path not in taken:
        if not read_text(path, "card").lstrip().startswith("---"):
            raise InputError(
                f"{path}: a card starts with front matter between two `---` lines; "
                "if it is not a card, move it into a subfolder"
            )
        cards = [read_card(path)]
    elif path.suffix == ".py":
        cards = []
        for call in _definitions(path):
            given = {word.arg: word.value for word in call.keywords}
            first = _literal(call.args[0] if call.args else given.get("path"))
            if not ast.unparse(call.func).endswith("from_card"):
                name = _literal(given.get("name")) or first
            else:
                taken.add(card := path.parent / Path(first or f"{path.stem}.md").name)
                name = _literal(given.get("name")) or read_card(card).name
            cards.append(card_of({"name": name or path.stem, "description": "", "role": ""}, str(path)))
    else:
        return []
    for found in cards:
        check_own_name(found)
    return [found.name for found in cards]


def source_of(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeDecodeError):
        raise InputError(f"{path} is not UTF-8, and declares no encoding that fits it; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _definitions(path: Path) -> list[ast.Call]:
    if path.suffix != ".py" or "fusewright" not in (text := source_of(path)):
        return []
    try:
        nodes = _run_on_import(ast.parse(text))
    except (SyntaxError, ValueError) as error:
        raise InputError(
            f"{path}, line {getattr(error, 'lineno', None) or 1}: {getattr(error, 'msg', error)}"
        ) from None
    kinds = {"Agent", *(node.asname for node in nodes if isinstance(node, ast.alias) and node.name == "Agent")}
    for node in nodes:
        if isinstance(node, ast.ClassDef) and any(ast.unparse(b).rpartition(".")[2] in kinds for b in node.bases):
            kinds.add(node.name)
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func).removesuffix(".from_card").rpartition(".")[2] in kinds]


def _run_on_import(module: ast.Module) -> list[ast.AST]:
    """Returns the nodes that run on import. An agent that a handler makes for its own use is not deployed."""
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    nodes: list[ast.AST] = [*module.body]
    for node in nodes:
        if isinstance(node, ast.Call) and (function := functions.pop(ast.unparse(node.func), None)):
            nodes += function.body
        is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        if not (is_main or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)):
            nodes += ast.iter_child_nodes(node)
    return nodes


def passed_over(folder: Path) -> list[Path]:
    """Returns python files that could have been meant to define an agent, and do not."""
    used = listed(folder).files.values()
    return [path for path in sorted(folder.glob("[!._#]*.py")) if path.name not in used]


def _literal(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
