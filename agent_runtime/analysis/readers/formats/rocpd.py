"""Reads rocprofv3's SQLite database, through the views that it defines over its tables."""

import contextlib
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from agent_runtime.analysis.digest import Digest, Origin
from agent_runtime.analysis.readers.formats.rocprof import Record, Run
from agent_runtime.analysis.readers.opening import Source
from agent_runtime.units import show_bytes

MAGIC = b"SQLite format 3\0"
LONGEST_VALUE, BASE_S, BYTES_PER_S = 4_000_000, 10, 1_000_000
VIEWS = {
    "rocpd_info_agent": "agents",
    "kernels": "kernel trace",
    "memory_copies": "copy trace",
    "regions": "API trace",
    "counters_collection": "counters",
}
_COLUMNS = {
    "start": ("start_timestamp",),
    "end": ("end_timestamp",),
    "name": ("name", "kernel_name", "function", "direction"),
    "category": ("domain",),
    "tid": ("thread_id",),
    "pid": ("process_id",),
    "type": ("agent_type",),
    "agent_abs_index": ("agent_id",),
    "agent_absolute_index": ("agent_id",),
    "value": ("counter_value",),
    # What the CSV files call the correlation id. The column of that name holds an id from outside the profiler.
    "stack_id": ("correlation_id",),
    "correlation_id": (),
    **{f"{what}_{axis}": (f"{what}_size_{axis}",) for what in ("grid", "workgroup") for axis in "xyz"},
}
"""Where a view's column has other names in the CSV files."""


def read(source: Source) -> Digest:
    with contextlib.closing(Run(source.heartbeat)) as run, _opened(source) as database:
        present = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if "kernels" not in present or not any(name.startswith("rocpd_") for name in present):
            hint = "; Nsight Systems' exports are not read" if any(n.startswith("CUPTI_") for n in present) else ""
            raise source.unknown(f"it is an SQLite database without rocprofv3's `kernels` view{hint}")
        run.origins.append(Origin(name=source.name, format="rocprofv3 database"))
        for view in filter(present.__contains__, VIEWS):
            try:
                for record in _records(database, view):
                    run.take(VIEWS[view], record)
            except ValueError as error:
                raise source.fault(f"in `{view}`, {error}") from None
        digest = run.digest()
        if "counters_collection" not in present and "pmc_events" in present:
            is_counted = database.execute("SELECT 1 FROM pmc_events LIMIT 1").fetchone()
            note = f"{source.name} keeps its counters in a layout that is not read; export them with `rocpd convert`."
            return digest.model_copy(update={"notes": (*digest.notes, note)}) if is_counted else digest
        return digest


def _records(database: sqlite3.Connection, view: str) -> Iterator[Record]:
    cursor = database.execute(f"SELECT * FROM {view}")
    columns = [column[0].lower() for column in cursor.description]
    places = {name: k for k, column in enumerate(columns) for name in _COLUMNS.get(column, (column,))}
    places |= {"kernel_name": columns.index("kernel_name")} if "kernel_name" in columns else {}
    row: tuple[object, ...] = ()

    def value(*names: str) -> object:
        return next((row[places[name.lower()]] for name in names if name.lower() in places), None)

    def number(*names: str) -> float | None:
        return found if isinstance(found := value(*names), int | float) else None

    record = Record(lambda *names: "" if (found := value(*names)) is None else str(found), number)
    for row in cursor:  # noqa: B007  The record reads it.
        yield record


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[sqlite3.Connection]:
    """Opens the database. A view is a program that came with the file, so it may only read, and for a limited time."""
    with tempfile.TemporaryDirectory() as folder:
        path = source.content
        with source.opened() as file:
            if not isinstance(path, Path) or file.mode != "rb":
                with (path := Path(folder, "results.db")).open("wb") as copy:
                    shutil.copyfileobj(file, copy)
        head, size = source.head(100), path.stat().st_size
        page = int.from_bytes(head[16:18])
        if size < max(stated := int.from_bytes(head[28:32]) * (65536 if page == 1 else page), 100):
            raise source.fault(f"the database is cut off at {show_bytes(size)} of {show_bytes(max(stated, 512))}")
        deadline = time.monotonic() + BASE_S + size / BYTES_PER_S
        # Without `immutable`, reading a database in WAL mode would write files beside it.
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        try:
            with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as database:
                database.text_factory = lambda data: data.decode(errors="replace")
                database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LONGEST_VALUE)
                database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
                database.set_authorizer(_may)
                database.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
                yield database
        except sqlite3.Error as error:
            raise source.fault(f"the database cannot be read: {error}") from None


def _may(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_DENY if action in (sqlite3.SQLITE_RECURSIVE, sqlite3.SQLITE_PRAGMA) else sqlite3.SQLITE_OK
