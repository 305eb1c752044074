"""Finds the user's own source files that a file imports. Nothing of the user's is run, and nothing else is read."""

import contextlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agent_runtime.contracts.own_files import RESERVED, is_too_much, limits
from agent_runtime.errors import InputError
from gpu_runner.problem.imports.statements import exported_names, imported_names, relative_depth, with_absolute_imports
from gpu_runner.problem.source import read_source
from gpu_runner.settings import Settings

INIT = "__init__.py"
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


@dataclass
class Found:
    source: str
    """The importing file's text, with its relative imports spelt out."""
    files: dict[str, str] = field(default_factory=dict)
    """Each file's text, by its path from the folder that it is imported from."""
    paths: set[Path] = field(default_factory=set)
    searched: tuple[str, ...] = ()
    """The folders that were searched, if some module was in none of them."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Search:
    """Where to look for a top-level module: in `first`, then wherever this Python finds it, and then in `last`."""

    first: tuple[Path, ...]
    last: tuple[Path, ...]
    importers: tuple[Path, ...] = ()
    """The problem and kernel files. If one is named after a library that it imports, the library is meant."""

    @classmethod
    def around(cls, file: Path, source: str = "") -> "Search":
        """Python would look beside a script, or above a module's package. Any other folder is only a guess, and so does
        not come before an installed package."""
        file = file.resolve()
        root, _ = place_of(file, source)
        above = list(root.parents[:2]) if "sys.path" in source else []
        return cls((root,), _with_src([root, file.parent, *above, *_project_of(root), Path.cwd()]), (file,))

    @classmethod
    def here(cls) -> "Search":
        return cls((Path.cwd(),), _with_src([Path.cwd(), *_project_of(Path.cwd())]))

    def then(self, other: "Search") -> "Search":
        return Search((*self.first, *other.first), (*self.last, *other.last), (*self.importers, *other.importers))

    def folders(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(os.fsencode(f).decode(errors="replace") for f in (*self.first, *self.last)))

    def locate(self, name: str) -> list[Path] | None:
        """Returns the module's file, or its package's folders. The list is empty for a module that stays where it is
        installed, and None for one that is nowhere."""
        if name in RESERVED:
            return []
        known = _known_to_python(name)
        if known and any(_is_declared_readable(place) for place in known):
            return []
        if found := [place for place in _regular(name, self.first) if not (known and place in self.importers)]:
            return found
        own = [place for place in known or () if not _is_installed(place)]
        if known is not None and not (known and all(_is_namespace(place) for place in known)):
            return own
        folders = [folder / name for folder in (*self.first, *self.last) if os.path.isdir(folder / name)]
        return _regular(name, self.last) or list(dict.fromkeys([*folders, *own])) or (None if known is None else [])

    def file_of(self, module: str) -> Path | None:
        """Returns the source file of one of the user's modules."""
        top, *rest = module.split(".")
        places = self.locate(top) or []
        for part in rest:
            places = _inside(places, part)
        return _source_file(places)


def place_of(file: Path, source: str) -> tuple[Path, str]:
    """Returns the folder that the file is imported from, and its package. A folder with no `__init__.py` counts as a
    package if a relative import reaches it."""
    root, parts, depth = file.parent, list[str](), relative_depth(source)
    while root.name.isidentifier() and (len(parts) < depth or os.path.isfile(root / INIT)):
        root, parts = root.parent, [root.name, *parts]
    if len(parts) < depth:
        raise InputError(
            f"{file.name} has a relative import that reaches {root}, which cannot be a package under that name; "
            "import the module by its plain name instead"
        )
    return root, ".".join(parts)


def imports_of_file(file: Path, source: str) -> Found:
    _, package = place_of(file.resolve(), source)
    return find_imports(with_absolute_imports(source, package), Search.around(file, source))


def imports_of_kernel(file: Path, source: str, problem: Search, known: Mapping[str, str]) -> Found:
    """Finds what a kernel imports beyond the `known` files of its problem. It may import the problem file itself."""
    found = find_imports(source, problem.then(Search.around(file, source)))
    found.files = {path: text for path, text in found.files.items() if path not in known}
    return found


def find_imports(source: str, search: Search) -> Found:
    found, size_bytes = Found(source), 0
    waiting, places = deque(imported_names(source, "")), dict[str, list[Path]]()
    while waiting:
        parts = waiting.popleft().split(".")
        for count, part in enumerate(parts, 1):
            name, parent = ".".join(parts[:count]), ".".join(parts[: count - 1])
            if part == "*" and (text := found.files.get("/".join([*parts[:-1], INIT]))):
                waiting += [f"{parent}.{member}" for member in exported_names(text) if member.isidentifier()]
            if not part.isidentifier():
                break
            if name in places:
                continue
            places[name] = _inside(places[parent], part) if parent else _top_level(name, search, found)
            if not (file := _source_file(places[name])):
                continue
            path = "/".join([*parts[:count], INIT]) if file.name == INIT else "/".join(parts[:count]) + ".py"
            _check_link(file, search)
            found.files[path] = text = read_source(file)
            found.paths.add(file.resolve())
            if is_too_much(len(found.files), size_bytes := size_bytes + len(text.encode())):
                raise InputError(
                    f"the files that the problem imports are over {limits()}, at {file}. Import less, or install "
                    f"`{parts[0]}` on the runner and name its folder in FUSEWRIGHT_READABLE, so that it is not sent"
                )
            waiting += imported_names(text, name if file.name == INIT else parent)
    return found


def without_helpers(files: Sequence[Path]) -> list[Path]:
    """Leaves out of a suite the files that have no inputs, and that belong to a package or that another one imports."""
    texts, imported = dict[Path, str](), set[Path]()
    for file in files:
        with contextlib.suppress(InputError):  # It stays in the suite, whose run of it reports this.
            texts[file] = read_source(file)
            imported |= imports_of_file(file, texts[file]).paths - {file.resolve()}
    plain = [file for file, text in texts.items() if "get_inputs" not in text]
    helpers = {file for file in plain if file.resolve() in imported or os.path.isfile(file.with_name(INIT))}
    return [file for file in files if file not in helpers]


def _check_link(file: Path, search: Search) -> None:
    """What is found gets sent and packed, so a link must not bring in another kind of file, or one from elsewhere."""
    target, folders = file.resolve(), [*search.first, *search.last]
    if target.suffix != ".py":
        raise InputError(f"{file} is a link to {target}, which is not a .py file, and so is not read")
    allowed = [*folders, *(Path(folder).resolve() for folder in sys.path)]
    if any(map(file.is_relative_to, folders)) and not any(map(target.is_relative_to, allowed)):
        raise InputError(
            f"{file} leads through a link to {target}, which is outside the project. If that may be sent with the "
            "problem, put its folder on PYTHONPATH"
        )


def _top_level(name: str, search: Search, found: Found) -> list[Path]:
    if name in RESERVED:
        hidden = [place for place in _regular(name, search.first) if place not in search.importers]
        found.warnings += [
            f"`import {name}` gives the library, not {place}; rename that if it was meant"
            for place in hidden
            if place not in (_known_to_python(name) or ())
        ]
    places = search.locate(name)
    if places is None or (places and all(map(_is_namespace, places))):
        found.searched = search.folders()
    return places or []


def _regular(name: str, folders: Iterable[Path]) -> list[Path]:
    """Returns the first package with an `__init__.py`, or module, that has the name."""
    for folder in folders:
        if os.path.isfile(folder / name / INIT):
            return [folder / name]
        if os.path.isfile(folder / f"{name}.py"):
            return [folder / f"{name}.py"]
    return []


def _inside(package: Sequence[Path], name: str) -> list[Path]:
    return _regular(name, package) or [folder / name for folder in package if os.path.isdir(folder / name)]


def _source_file(places: Sequence[Path]) -> Path | None:
    files = [place / INIT if os.path.isdir(place) else place for place in places]
    return next((file for file in files if file.suffix == ".py" and os.path.isfile(file)), None)


def _is_namespace(place: Path) -> bool:
    return os.path.isdir(place) and not os.path.isfile(place / INIT)


def _known_to_python(name: str) -> list[Path] | None:
    """Asks for a top-level name, which imports nothing. This covers PYTHONPATH and editable installs."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # A module that was made in memory has no spec.
        return None
    if spec is None:
        return None
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(place).absolute() for place in places]


def _is_installed(place: Path) -> bool:
    """Whether an installer put it there. Every child may read such a folder."""
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(map(place.is_relative_to, libraries)) or any(place.parent.glob("*.dist-info"))


def _is_declared_readable(place: Path) -> bool:
    """Whether FUSEWRIGHT_READABLE lets a child import it from where it is, with its data and compiled parts."""
    is_importable = place.parent != Path.cwd() or str(Path.cwd()) in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return is_importable and any(map(place.is_relative_to, Settings.from_environment().readable))


def _project_of(folder: Path) -> list[Path]:
    marked = (f for f in (folder, *folder.parents) if any(os.path.exists(f / mark) for mark in _PROJECT_MARKS))
    return [project] if (project := next(marked, None)) else []


def _with_src(folders: Iterable[Path]) -> tuple[Path, ...]:
    both = (each for folder in folders for each in (folder, folder / "src"))
    return tuple(dict.fromkeys(filter(os.path.isdir, both)))
