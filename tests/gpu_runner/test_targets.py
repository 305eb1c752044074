"""The names of targets, and the limits that differ between them."""

import pytest

from agent_runtime.contracts.verdict import Resources
from gpu_runner.targets import TARGETS, canonical

SPELLINGS = {
    "sm_90": ("SM90", "sm_90a", "h100", "NVIDIA H200"),
    "sm_100": ("sm100", "sm_100a", "B200", "GB200"),
    "sm_120": ("sm_120a", "RTX 5090", "rtx-5090", "5090", "NVIDIA GeForce RTX 5090"),
    "gfx942": ("MI300X", "AMD MI300X"),
    "ascend910b": ("910B", "Ascend 910B"),
    "avx2": (" AVX2 ",),
    "rtx": ("RTX",),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_target_is_found_by_its_architecture_or_its_product(name):
    assert {canonical(spelling) for spelling in SPELLINGS[name]} == {name}


def test_the_two_blackwells_differ_in_shared_memory():
    launch = Resources(kernel="tile", grid=(8,), threads=256, registers=128, shared_bytes=196_608)
    assert not list(TARGETS["sm_100"].excesses(launch))
    assert list(TARGETS["sm_120"].excesses(launch)) == [
        "tile needs 196,608 bytes of shared memory, and sm_120 allows 101,376"
    ]
    assert [TARGETS[name].capability for name in ("sm_100", "sm_120")] == [(10, 0), (12, 0)]
