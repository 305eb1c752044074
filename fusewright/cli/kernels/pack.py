"""Turn kernels, or a whole model's export, into a wheel that needs only torch."""

import argparse
import shlex
from collections.abc import Iterator

from rich.text import Text

from agent_runtime.contracts.packing import PackedKernel
from fusewright.cli.options import display_name, path
from fusewright.pack.api import LAYOUTS, pack
from fusewright.pack.libraries import ISAS
from fusewright.terminal import Terminal, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", type=path, nargs="+", metavar="[NAME=]FOLDER", help="what `optimize` or `optimize-model` wrote")
    add("--out", type=path, default="dist", metavar="DIR", help="where to write the package (default dist)")
    add("--name", metavar="NAME", help="the package's name (default: the first kernel's, with _kernels)")
    add("--version", default="0.1.0", metavar="V", help="the package's version (default 0.1.0)")
    about_isa = "build only for this instruction set; repeatable (default: all that have a compiler here)"
    add("--isa", action="append", choices=ISAS, help=about_isa)
    about_layout = "`kernels` writes a folder for Hugging Face's package of that name (default wheel)"
    add("--layout", choices=LAYOUTS, default="wheel", help=about_layout)
    add("--force", action="store_true", help="replace a package of the same name and version")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    options = {"name": args.name, "version": args.version, "isas": args.isa, "force": args.force}
    written, receipt = pack(args.folders, args.out, layout=args.layout, progress=terminal.progress, **options)
    shown = [line for kernel in receipt.kernels for line in _lines(kernel)]
    shown += [plain(f"Note: {note}") for note in receipt.notes]
    place = display_name(str(written))
    shown.append(plain(f"Wrote {place}"))
    if written.suffix == ".whl":
        shown.append(plain(f"To install it: pip install {shlex.quote(place)}", "dim"))
    terminal.result({"path": place, **receipt.model_dump(mode="json")}, *shown)
    return 0


def _lines(kernel: PackedKernel) -> Iterator[Text]:
    yield plain(kernel.name, "bold")
    rows = [
        (library.isa, "verified as packed" if library.verified else f"NOT verified: {library.why_not}")
        for library in kernel.libraries
    ]
    rows += [(isa, f"no library: {why}") for isa, why in kernel.not_built.items()]
    rows += [("use", kernel.use), ("operator", kernel.operator or ""), ("needs", ", ".join(kernel.requires))]
    rows += [("note", note) for note in kernel.notes]
    yield from (plain(f"  {label:<9} {text}") for label, text in rows if text)
