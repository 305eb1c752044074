"""Writing a result into a folder loses nothing that cost money or work."""

import pytest

from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.receipt import Receipt
from orchestrator.workflow.conclusion import Delivery
from orchestrator.workflow.drivers.files import deliver
from tests.support.paths import STORED
from tests.support.timings import BUSY, timing

GENERATED, SEARCHED = (
    Receipt.model_validate_json((STORED / f"{n}/receipt.json").read_text()) for n in ("v1", "search")
)


def result(kernel, receipt=GENERATED, **changes):
    return Delivery(kernel, receipt.model_copy(update={"kernel_sha256": sha256(kernel), "run_id": kernel} | changes))


def copies(folder):
    return sorted(file.read_text() for file in folder.glob("kernel_*.py"))


REFERENCE = {"outcome": "unchanged", "timing": None}
CASES = {
    "a model's kernel, then none": (result("old", SEARCHED), result("new", **REFERENCE), True),
    "a model's kernel, then the generator's": (result("old", SEARCHED), result("new"), True),
    "a remembered one": (result("old", author="model"), result("new"), True),
    "a paid search, then its kernel from memory": (result("old", SEARCHED), result("old", run_id="later"), True),
    "the generator's, then none": (result("old"), result("new", **REFERENCE), True),
    "the generator's, then one for other sizes": (result("old"), result("new", sizes={"n": "1"}), True),
    "a measured kernel, then a busy machine": (result("old"), result("new", timing=timing(3, contention=BUSY)), True),
    "the generator's, then its next": (result("old"), result("new"), False),
    "the reference, then a kernel": (result("old", **REFERENCE), result("new"), False),
    "one run, delivered twice": (result("old", SEARCHED), result("old", SEARCHED), False),
}


@pytest.mark.parametrize(("first", "second", "is_kept"), CASES.values(), ids=CASES)
def test_an_earlier_result_is_kept_with_its_receipt_unless_nothing_is_lost(tmp_path, first, second, is_kept):
    deliver(first, tmp_path)
    before = [(tmp_path / name).read_text() for name in ("kernel.py", "receipt.json")]
    written, kept = deliver(second, tmp_path)
    assert [file.read_text() for file in kept] == (before if is_kept else [])
    assert (tmp_path / "kernel.py").read_text() == second.kernel
    assert Receipt.model_validate_json((tmp_path / "receipt.json").read_text()) == written.receipt
    assert all(file.name in written.receipt.notes[-1] for file in kept)


def test_a_copy_never_replaces_another(tmp_path):
    deliver(result("paid", SEARCHED), tmp_path)
    _, (copy, _) = deliver(result("free"), tmp_path)
    copy.write_text("paid, then edited")
    deliver(result("paid", SEARCHED), tmp_path)
    deliver(result("free"), tmp_path)
    assert {"paid", "paid, then edited"} <= set(copies(tmp_path))


def test_a_receipt_that_cannot_be_read_is_kept(tmp_path):
    (tmp_path / "receipt.json").write_bytes(b"\xff mine")
    assert [file.read_bytes() for file in deliver(result("new"), tmp_path)[1]] == [b"\xff mine"]
