"""Every profiler's and monitor's file, whole, respelt and damaged."""

import gzip
import json
import os
import sqlite3
import threading

import pytest

from agent_runtime.analysis.readers.numbers import Numbers
from fusewright import InputError, analyze, read_profile
from tests.support import profiles
from tests.support.paths import STORED
from tests.support.profiles import (
    ADD,
    GEMM,
    H100,
    LOGS,
    MI300X,
    ROCPROF,
    Trace,
    gpu_run,
    ncu_details,
    ncu_raw,
    ncu_summary,
)

TRACE = gpu_run(steps=3).text
TEXTS = {
    "trace": TRACE,
    "ncu details": ncu_details(),
    "ncu raw": ncu_raw(),
    "rocprofv3 trace": ROCPROF["kernel_trace"],
    "rocprofv3 counters": ROCPROF["counter_collection"],
    "cuda": profiles.CUDA,
    "triton": profiles.TRITON,
    "receipt": (STORED / "v1/receipt.json").read_text(),
    **LOGS,
}


def read(*texts):
    return read_profile(text.encode() if isinstance(text, str) else text for text in texts)


@pytest.mark.parametrize("kind", TEXTS)
def test_packing_encoding_and_line_ends_change_nothing(kind):
    text = TEXTS[kind]
    forms = (gzip.compress(text.encode()), text.encode("utf-8-sig"), text.replace("\n", "\r\n"))
    assert [read(form) for form in (*forms, f"{text}\n\n")] == [read(text)] * 4
    with pytest.raises(InputError, match="it is not UTF-8; save it"):
        read(text.encode("utf-16"))


@pytest.mark.parametrize("kind", TEXTS)
def test_a_file_that_ends_anywhere_is_read_or_refused_by_name(kind):
    data = TEXTS[kind].encode()
    for end in range(1, len(data), len(data) // 23):
        try:
            assert read(data[:end]).origins
        except InputError as error:
            assert "the bytes" in str(error)


@pytest.mark.parametrize(("device", "vendor", "architecture"), [(H100, "nvidia", "sm_90"), (MI300X, "amd", "")])
def test_a_gpus_kernels_get_the_shapes_and_the_work_of_the_operators_that_launched_them(device, vendor, architecture):
    digest = read(gpu_run(gap=10, device=device).text)
    product, total = digest.kernels
    assert (digest.device.vendor, digest.device.architecture) == (vendor, architecture)
    assert (product.name, product.kind, product.dtype, product.calls) == (GEMM, "gemm", "bfloat16", 10)
    assert (product.total_us, product.flops, product.bytes) == (4000, 2 * 4096**3, 3 * 2 * 4096**2)
    assert product.counters == {"registers": 168, "blocks": 1024, "threads": 256}
    assert (total.name, total.operator, total.kind, total.bytes) == (ADD, "aten::add", "elementwise", 3 * 4 * 16e6)
    line = digest.timeline
    assert (line.busy_us, line.short_gaps_us, line.runtime["launch"].calls) == (5000, 191, 20)


def test_a_bare_list_of_events_and_a_copy_that_took_no_time_are_read():
    trace = gpu_run(steps=1).kernel("Memcpy HtoD (Pinned -> Device)", 0, category="gpu_memcpy", bytes=8, rate="?")
    digest = read(json.dumps(trace.events).replace('"rate": "?"', '"memory bandwidth (GB/s)": inf'))
    assert [kernel.kind for kernel in digest.kernels] == ["gemm", "elementwise", "transfer"]


def test_an_operator_keeps_only_its_own_time_unless_it_does_the_work():
    trace = Trace()
    for name, start, length in (("linear", 0, 100), ("addmm", 10, 80), ("copy_", 20, 30)):
        trace.event("cpu_op", f"aten::{name}", start, length)
    assert {k.name: k.total_us for k in read(trace.text).kernels} == {"aten::addmm": 80, "aten::linear": 20}


def test_a_slow_first_call_is_left_out_as_warm_up():
    trace = Trace()
    for time_us in (90_000, 100, 100, 100):
        trace.operator("aten::mm", time_us, [[64, 64]] * 2)
    digest = read(trace.text)
    assert (digest.timeline.warm_up_us, digest.whole_us, digest.kernels[0].total_us) == (89_900, 400, 400)


def test_kernels_beyond_the_longest_are_pooled_and_no_time_is_lost():
    trace = Trace()
    for size in range(1, 601):
        trace.operator("aten::add" if size % 2 else f"own::op{size}", size, [[size]])
    digest = read(trace.text)
    assert (len(digest.kernels), digest.kernels_us) == (250 + 1 + 175, 600 * 601 / 2)


def test_a_trace_whose_kernels_were_not_recorded_says_so():
    trace = gpu_run()
    trace.events = [event for event in trace.events if event["cat"] != "kernel"]
    assert "CUPTI" in read(trace.text).notes[0]


@pytest.mark.parametrize("marks", [",.", ".,", ".", ",", "\u202f,", "'."])
@pytest.mark.parametrize("page", [ncu_details, ncu_raw, ncu_summary])
def test_nsight_computes_pages_agree_under_every_locale(page, marks):
    digest = read(page(marks))
    (kernel,) = digest.kernels
    assert (kernel.name, kernel.calls, kernel.total_us, digest.notes) == (profiles.FLIP, 2, pytest.approx(2501), ())
    wanted = {"compute_pct": 12.25, "memory_pct": 88.5, "dram_bytes_per_s": 1373.5e9, "shared_bytes": 4096}
    assert kernel.counters.items() >= (wanted | {"blocks": 2048, "threads": 256, "registers": 40}).items()
    assert digest.device.architecture == "sm_90"


@pytest.mark.parametrize(
    ("unit", "value"), [("ns", 2_500_000), ("nsecond", 2_500_000), ("usecond", 2500.0), ("ms", 2.5)]
)
def test_a_duration_is_read_in_its_own_unit(unit, value):
    assert read(ncu_raw(more={"gpu__time_duration.sum": (unit, value)})).kernels[0].typical_us == pytest.approx(2500)


def test_a_number_that_nothing_settles_is_read_with_a_note():
    digest = read('"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n"0","k","Duration","us","1,234"\n')
    assert (digest.kernels[0].total_us, "1,234 was read as 1234" in digest.notes[0]) == (pytest.approx(1234), True)


@pytest.mark.parametrize(
    ("text", "beside", "value"),
    [("1,234", "0,5", 1.234), ("1.234", "0,5", 1234), ("12,34,567.5", "", 1234567.5), ("n/a", "", None)],
)
def test_a_files_other_values_settle_a_number(text, beside, value):
    assert Numbers([beside]).read(text) == value


def test_a_table_that_a_spreadsheet_saved_with_semicolons_is_the_same():
    assert read(ncu_raw(".,").replace('","', ";").replace('"', "")).kernels == read(ncu_raw()).kernels


def test_counters_join_a_traces_kernels_by_name_and_grid():
    trace = Trace(H100)
    for grid in (2048, 64):
        trace.kernel("flip(float*, float const*, int)", grid, grid=[grid, 1, 1])
    large, small = read(ncu_raw(), trace.text).kernels
    assert (large.total_us, large.counters["dram_pct"], "dram_pct" in small.counters) == (2048, 41, False)
    assert "its counters are unused" in read(ncu_raw(), TRACE).notes[0]


def test_rocprofv3s_folder_and_its_database_give_the_same_run(tmp_path):
    (folder := tmp_path / "prof/node-1").mkdir(parents=True)
    for name, text in {**ROCPROF, "notes": "Tuesday's run"}.items():
        (folder / f"9_{name}.csv").write_text(text)
    database = profiles.rocpd(tmp_path / "9_results.db")
    digests = [read_profile(given) for given in (folder.parent, database, gzip.compress(database.read_bytes()))]
    (kernel,), line = digests[0].kernels, digests[0].timeline
    assert (kernel.calls, kernel.total_us, line.short_gaps_us, line.runtime["launch"].total_us) == (4, 1002, 157.5, 24)
    wanted = {"blocks": 1024, "registers": 24, "spilled_bytes": 64, "memory_pct": 81.25, "dram_read_bytes": 2 << 20}
    assert kernel.counters.items() >= wanted.items()
    for digest in digests:
        assert (digest.device.name, digest.device.architecture, digest.timeline) == (MI300X["name"], "gfx942", line)
        assert digest.kernels[0].counters.items() >= wanted.items()
    assert "9_notes.csv" in digests[0].notes[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["9_results.db", "prof"]


@pytest.mark.parametrize("name", ["kernel_trace", "counter_collection", "kernel_stats"])
def test_each_of_rocprofv3s_tables_of_kernels_can_stand_alone(name):
    (kernel,) = read("W2026 tool.cpp:88] output is in prof\n" + ROCPROF[name]).kernels
    assert (kernel.name, kernel.calls, kernel.total_us) == (profiles.SCALE, 4, 1002)


def test_a_database_that_is_cut_off_or_anothers_is_refused(tmp_path):
    with pytest.raises(InputError, match="the database is cut off at"):
        read(profiles.rocpd(tmp_path / "whole.db").read_bytes()[:-3000])
    sqlite3.connect(tmp_path / "nsys.db").execute("CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start)").connection.close()
    with pytest.raises(InputError, match="Nsight Systems"):
        read_profile(tmp_path / "nsys.db")


@pytest.mark.parametrize("layout", LOGS)
def test_every_monitors_layout_shows_the_same_throttling(layout):
    digest = read(LOGS[layout])
    (gpu,) = digest.monitored
    assert (digest.origins[0].format, digest.notes) == (f"{layout.split()[0]} log", ())
    assert (gpu.samples, gpu.busy, gpu.hottest_c, gpu.mean_mhz, gpu.top_mhz) == (4, 3, 88, 1650, 1980)
    assert (gpu.thermal_share, gpu.power_share or 0, round(gpu.most_w)) == (pytest.approx(2 / 3), 0, 650)


@pytest.mark.parametrize("layout", LOGS)
def test_a_log_may_end_anywhere_after_its_first_samples(layout):
    text = LOGS[layout]
    for end in range(len(text) * 7 // 8, len(text), 7):
        (gpu,) = read(text[:end]).monitored
        assert (gpu.samples >= 3, gpu.hottest_c, gpu.thermal_share >= 1 / 3) == (True, 88, True)


def test_a_power_limit_is_found_where_each_driver_prints_it():
    nested = "        GPU Ceiling Power Limit\n            Current Power Limit           : 700.00 W"
    for text in (profiles.smi_query(), profiles.smi_query(limit=nested), profiles.SMI_TABLE, LOGS["nvidia-smi csv"]):
        digest = read(text)
        assert (digest.device.name, digest.monitored[0].limit_w) == (H100["name"], 700)


def test_source_is_marked_by_line_outside_its_comments():
    marks = [(mark.what, mark.line) for mark in read(profiles.CUDA).code[0].marks]
    assert marks == [
        ("large_array", 5),
        ("constant_loop", 6),
        ("strided_global", 7),
        ("float64", 7),
        ("strided_shared", 10),
    ]
    assert "strided_shared" not in str(read(profiles.CUDA.replace("[SIDE][SIDE]", "[SIDE][SIDE + 1]")).code)


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("#include <hip/hip_runtime.h>\n" + profiles.CUDA, "hip"),
        (f'import torch\nraise SystemExit\nSOURCE = """{profiles.CUDA}"""\n', "cuda"),
        (profiles.TRITON, "triton"),
        ((STORED / "v1/kernel.py").read_text(), "cpp"),
    ],
    ids=lambda value: value[:6],
)
def test_a_sources_language_is_told_without_running_it(text, language):
    assert read(text).code[0].language == language


_MISALIGNED = ncu_summary().replace('"2","Section"', '"Section","2"')
REFUSED = {
    "the file is empty": " \n",
    "it is not a torch.profiler trace": "Dear team,\nthe run was slow.\n",
    "it is binary": bytes(range(256)),
    "ncu --import": b"NVR\0\1\2",
    "zip archive": b"PK\3\4\0",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\n",
    "has no `traceEvents`": '{"loss": 2.3}',
    "nested too deeply": '{"a":' * 5000,
    "holds only a path": "/data/trace.json",
    r"the trace is cut off after \d+ events": TRACE[: len(TRACE) // 2],
    "its gzip stream ends early": gzip.compress(TRACE.encode())[:-30],
    "its gzip stream is damaged": gzip.compress(TRACE.encode())[:-8] + bytes(8),
    "the JSON is damaged after": TRACE.replace('"dur": 100', '"dur" 100'),
    "event 1 is malformed": '{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "ts": "noon", "dur": 1}]}',
    "nothing ran while the profiler was active": '{"traceEvents": []}',
    "profiled nothing: ERR_NVGPUCTRPERM": "==PROF== Connected to process 1\n==ERROR== ERR_NVGPUCTRPERM - no access\n",
    "banner and no CSV header": profiles.NCU_BANNER,
    "run it with --csv": "  flip (8, 1, 1)x(32, 1, 1)\n    Section: GPU Speed Of Light Throughput\n",
    "line 8: the file is cut off or damaged: a quote": ncu_raw()[:-4],
    "line 23: the file is cut off or damaged: it has 13 of 15": ncu_details().rpartition(',"byte/block"')[0],
    "is the row of units missing": "".join(line for line in ncu_raw().splitlines(True) if not line.startswith('""')),
    "which is not a number": ncu_raw().replace("12.25", "12.2.5"),
    "--print-summary per-kernel": _MISALIGNED,
    "line 5: the file is cut off or damaged: it has 11 of 22": ROCPROF["kernel_trace"].rpartition(",512")[0],
    "line 21: the row is cut off": ROCPROF["counter_collection"][:-5],
    "has a spreadsheet rounded it": ROCPROF["kernel_trace"].replace(str(profiles.EPOCH_NS), "1.79E+18"),
    "add the run's kernel_trace.csv": ROCPROF["hip_api_trace"],
    "the first rocprof": '"Index","KernelName","gpu-id"\n0,"k",0\n',
    "rocprofv3's JSON": '{"rocprofiler-sdk-tool": []}',
    "leave out `noheader`": "0, 88, 650.25 W, 1485 MHz\n",
    "no sample has a temperature": LOGS["nvidia-smi csv"].splitlines()[0],
    "not valid Python": profiles.TRITON[:-12],
    "the JSON is cut off": TEXTS["receipt"][:900],
    "upgrade Fusewright": '{"fusewright_digest": 2}',
    "one of Fusewright's files, but damaged": '{"fusewright_digest": 1, "origins": 3}',
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(cause):
    with pytest.raises(InputError, match=cause):
        read(REFUSED[cause])


def test_what_is_no_file_of_one_run_is_refused(tmp_path):
    for given, cause in (
        ([tmp_path / "absent.json"], "cannot read .*absent.json: No such file"),
        ([tmp_path], "a folder with no files"),
        ([TRACE], "give a file's contents as bytes"),
        ([{"traceEvents": []}], "not dict"),
        ([TRACE.encode()] * 2, "each time a whole run"),
    ):
        with pytest.raises(InputError, match=cause):
            analyze(*given)


def test_a_pipe_is_read_like_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(TRACE,), daemon=True).start()
    assert read_profile(pipe).kernels == read(TRACE).kernels
