"""Samples in the layouts of profilers and monitors. Their figures are made up, so that every answer is known."""

import contextlib
import json
import random
import sqlite3

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int, float*)"
SOFTMAX = "void (anonymous namespace)::softmax_warp_forward<float, float, 10>(float*, float const*, int)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "computeMinor": 0, "warpSize": 32, "numSms": 132}
MI300X = {"id": 0, "name": "AMD Instinct MI300X", "computeMajor": 9, "computeMinor": 4, "warpSize": 64, "numSms": 304}
EPOCH_US = 5_123_456_789_000


def _shapes(dims, dtype):
    return {"Input Dims": dims, "Input type": [dtype] * len(dims)} if dims else {}


class Trace:
    """Each call starts where the last one ended."""

    def __init__(self, device=None, **header):
        self.events, self.now, self.device = [], 0, device
        self.header = {"schemaVersion": 1, "deviceProperties": [device] if device else [], **header}

    def event(self, category, name, start, length, tid=1, **args):
        place = {"pid": 0 if "stream" in args else 77, "tid": args.get("stream", tid)}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, **place, "ts": EPOCH_US + start, "dur": length, "args": args}
        )

    def operator(self, name, length, dims=(), gap=0):
        self.event("cpu_op", name, self.now + gap, length, **_shapes(dims, "float"))
        self.now += gap + length
        return self

    def kernel(self, name, length, operator="", dims=(), of="float", gap=0, stream=7, category="kernel", **args):
        """It is launched just before it starts. On a stream other than 7, it runs beside what follows."""
        start, correlation = self.now + gap, len(self.events) + 1
        if operator:
            self.event("cpu_op", operator, start - 1, 0.75, **_shapes(dims, of))
        call = "hipLaunchKernel" if self.device == MI300X else "cudaLaunchKernel"
        self.event("cuda_runtime", call, start - 0.75, 0.25, correlation=correlation)
        self.event(category, name, start, length, device=0, stream=stream, correlation=correlation, **args)
        self.now = start + length if stream == 7 else start
        return self

    @contextlib.contextmanager
    def step(self, number):
        start = self.now - 1.5 * bool(self.device)
        yield
        self.event("user_annotation", f"ProfilerStep#{number}", start, self.now - start - 2 * bool(self.device))

    @property
    def text(self):
        """The profiler writes events by their kind, and not in the order of time."""
        return json.dumps(self.header | {"traceEvents": sorted(self.events, key=lambda e: e["cat"])}, indent=1)

    @property
    def data(self):
        return self.text.encode()


def gpu_run(gemm_us=400, add_us=100, gap=0, steps=10, device=H100, seed=None, marked=False):
    """Steps of a product of 4096 cubed in bfloat16 and a sum of 16M floats. With a seed, times scatter by 2%."""
    trace, noise = Trace(device), random.Random(seed)
    for number in range(steps):
        first, second = (1 if seed is None else noise.uniform(0.98, 1.02) for _ in range(2))
        with trace.step(number) if marked else contextlib.nullcontext():
            launch = {"grid": [1024, 1, 1], "block": [256, 1, 1], "registers per thread": 168, "gap": gap}
            trace.kernel(GEMM, gemm_us * first, "aten::mm", [[4096, 4096]] * 2, "c10::BFloat16", **launch)
            trace.kernel(ADD, add_us * second, "aten::add", [[16_000_000]] * 2, gap=gap, grid=[15625, 1, 1])
    return trace


def cpu_run(slower=None, rows=512, seed=0, steps=20):
    """Five operators, a third of whose calls other work has held up. `slower` has factors on some of their times."""
    trace, noise = Trace(), random.Random(seed)
    for _ in range(steps):
        for name, time_us, dims in (
            ("mm", 2 * rows, [[rows, 512], [512, 512]]),
            ("add", 300, [[1_000_000]] * 2),
            ("gelu", 500, [[1_000_000]]),
            ("sum", 200, [[1_000_000]]),
            ("_softmax", 400, [[1000, 1000]]),
        ):
            held = noise.uniform(1, 1.01) * (noise.uniform(1, 2) if noise.random() < 1 / 3 else 1)
            trace.operator(f"aten::{name}", time_us * held * (slower or {}).get(name, 1), dims, gap=5)
    return trace


def quoted(*cells):
    return ",".join(f'"{cell}"' for cell in cells)


def spelt(value, marks=",."):
    """`marks` are the thousands separator and the decimal mark."""
    text = f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
    return text.translate({ord(","): marks[:-1], ord("."): marks[-1]})


NCU_BANNER = """==PROF== Connected to process 4101 (/usr/bin/python3.11)
step 1, loss 2.31, "warm"
==PROF== Profiling "flip" - 0: 0%....50%....100% - 38 passes
==PROF== Disconnected from process 4101
"""
NCU_METRICS = (
    ("gpu__time_duration.sum", "Duration", "us", 1250.5),
    ("sm__throughput.avg.pct_of_peak_sustained_elapsed", "Compute (SM) Throughput", "%", 12.25),
    ("gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed", "Memory Throughput", "%", 88.5),
    ("gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed", "DRAM Throughput", "%", 41.0),
    ("dram__bytes.sum.per_second", "Memory Throughput", "Gbyte/s", 1373.5),
    ("lts__t_sector_hit_rate.pct", "L2 Hit Rate", "%", 35.0),
    ("sm__warps_active.avg.pct_of_peak_sustained_active", "Achieved Occupancy", "%", 71.75),
    ("launch__registers_per_thread", "Registers Per Thread", "register/thread", 40),
    ("launch__shared_mem_per_block_static", "Static Shared Memory Per Block", "byte/block", 4096),
)
_NCU_LAUNCH = ("ID", "Process ID", "Process Name", "Host Name", "Kernel Name", "Context", "Stream", "Block Size")
_NCU_LAUNCH += ("Grid Size", "Device", "CC")
FLIP = "flip(float *, const float *, int)"


def _launch(number, name, grid=2048):
    return (number, 4101, "python3.11", "127.0.0.1", name, 1, 7, "(32, 8, 1)", f"({grid}, 1, 1)", 0, "9.0")


def ncu_details(marks=",.", rules=()):
    """A metric's row stops short of the rules' columns, with a bare comma."""
    columns = ("Section Name", "Metric Name", "Metric Unit", "Metric Value", "Rule Name", "Rule Type")
    lines = [quoted(*_NCU_LAUNCH, *columns, "Rule Description", "Estimated Speedup Type", "Estimated Speedup")]
    for number in range(2):
        launch = _launch(number, FLIP)
        lines += [quoted(*launch, "Section", label, unit, spelt(n, marks)) + "," for _, label, unit, n in NCU_METRICS]
        for rule, gain in rules:
            lines.append(quoted(*launch, "Section", "", "", "", rule, "OPT", "Words, and more.", "global", gain))
    return NCU_BANNER + "\n".join(lines) + "\n"


def ncu_raw(marks=",.", name=FLIP, grid=2048, more=None):
    """`more` has metrics to add or replace, as values or as pairs of a unit and a value."""
    metrics = {metric: (unit, value) for metric, _, unit, value in NCU_METRICS}
    metrics |= {metric: given if isinstance(given, tuple) else ("", given) for metric, given in (more or {}).items()}
    values = [spelt(value, marks) for _, value in metrics.values()]
    lines = [
        quoted(*_NCU_LAUNCH, "device__attribute_display_name", "device__attribute_multiprocessor_count", *metrics),
        quoted(*[""] * (len(_NCU_LAUNCH) + 2), *(unit for unit, _ in metrics.values())),
        *(quoted(*_launch(number, name, grid), H100["name"], 132, *values) for number in range(2)),
    ]
    return NCU_BANNER + "\n".join(lines) + "\n"


def ncu_summary(marks=",."):
    columns = ("Process ID", "Process Name", "Host Name", "Kernel Name", "Block Size", "Grid Size", "Device", "CC")
    columns += ("Invocations", "Section Name", "Metric Name", "Metric Unit", "Minimum", "Maximum", "Average")
    launch = (4101, "python3.11", "127.0.0.1", FLIP, "(32, 8, 1)", "(2048, 1, 1)", 0, "9.0", 2, "Section")
    rows = (quoted(*launch, label, unit, *[spelt(float(n), marks)] * 3) for _, label, unit, n in NCU_METRICS)
    return NCU_BANNER + "\n".join([quoted(*columns), *rows]) + "\n"


SCALE = "scale_rows(float*, float const*, int)"
EPOCH_NS = 1_790_000_000_000_000_123
_STARTS_NS = [EPOCH_NS + 300_000 * k for k in range(4)]
_RESOURCES, _SIZES = (512, 64, 24, 0, 16), (256, 1, 1, 262144, 1, 1)
AMD_COUNTERS = {"VALUBusy": 9.5, "MemUnitBusy": 81.25, "FETCH_SIZE": 2048.0, "TCC_HIT_sum": 100, "TCC_MISS_sum": 300}


def _table(header, rows):
    """rocprofv3 quotes text and leaves numbers bare."""
    lines = (",".join(f'"{cell}"' if isinstance(cell, str) else str(cell) for cell in row) for row in rows)
    return "\n".join([quoted(*header.split()), *lines]) + "\n"


ROCPROF = {
    "kernel_trace": _table(
        "Kind Agent_Id Queue_Id Stream_Id Thread_Id Dispatch_Id Kernel_Id Kernel_Name Correlation_Id Start_Timestamp "
        "End_Timestamp LDS_Block_Size Scratch_Size VGPR_Count Accum_VGPR_Count SGPR_Count Workgroup_Size_X "
        "Workgroup_Size_Y Workgroup_Size_Z Grid_Size_X Grid_Size_Y Grid_Size_Z",
        [
            ("KERNEL_DISPATCH", "Agent 2", 1, 0, 9, k, 5, SCALE, k, at, at + 250_500, *_RESOURCES, *_SIZES)
            for k, at in enumerate(_STARTS_NS, 1)
        ],
    ),
    "hip_api_trace": _table(
        "Domain Function Process_Id Thread_Id Correlation_Id Start_Timestamp End_Timestamp",
        [("HIP_RUNTIME_API", "hipLaunchKernel", 9, 9, k, at - 9000, at - 3000) for k, at in enumerate(_STARTS_NS, 1)],
    ),
    "agent_info": _table(
        "Node_Id Logical_Node_Id Agent_Type Cu_Count Wave_Front_Size Name Vendor_Name Product_Name",
        [(0, 0, "CPU", 96, 0, "EPYC", "CPU", "EPYC"), (2, 2, "GPU", 304, 64, "gfx942", "AMD", MI300X["name"])],
    ),
    "counter_collection": _table(
        "Correlation_Id Dispatch_Id Agent_Id Queue_Id Process_Id Thread_Id Grid_Size Kernel_Id Kernel_Name "
        "Workgroup_Size LDS_Block_Size Scratch_Size VGPR_Count Accum_VGPR_Count SGPR_Count Counter_Name Counter_Value "
        "Start_Timestamp End_Timestamp",
        [
            (k, k, "Agent 2", 1, 9, 9, 262144, 5, SCALE, 256, *_RESOURCES, name, value, at, at + 250_500)
            for k, at in enumerate(_STARTS_NS, 1)
            for name, value in AMD_COUNTERS.items()
        ],
    ),
    "kernel_stats": _table(
        "Name Calls TotalDurationNs AverageNs Percentage MinNs MaxNs StdDev",
        [(SCALE, 4, 1_002_000, 250500.0, 100.0, 250_500, 250_500, 0.0)],
    ),
}


def rocpd(path):
    """The same run as `ROCPROF`. As in rocprofv3's, the names that are read are views over tables with a suffix."""
    launch = {"name": SCALE, "agent_abs_index": 2, "queue_id": 1, "stream_id": 0, "pid": 9, "tid": 9}
    launch |= {"correlation_id": 0, "scratch_size": 64, "vgpr_count": 24}
    shape = {"grid_x": 262144, "grid_y": 1, "grid_z": 1, "workgroup_x": 256, "workgroup_y": 1, "workgroup_z": 1}
    timed = [{"stack_id": k, "dispatch_id": k, "start": at, "end": at + 250_500} for k, at in enumerate(_STARTS_NS, 1)]
    call = {"category": "HIP_RUNTIME_API_EXT", "name": "hipLaunchKernel", "tid": 9, "correlation_id": 0}
    counted = {"kernel_name": SCALE, "grid_size": 262144, "workgroup_size": 256, "pid": 9}
    views = {
        "rocpd_info_agent": [{"type": "GPU", "name": "gfx942", "product_name": MI300X["name"]}],
        "kernels": [launch | shape | {"lds_size": 512} | row for row in timed],
        "regions": [call | row | {"start": row["start"] - 9000, "end": row["start"] - 3000} for row in timed],
        "counters_collection": [
            counted | row | {"counter_name": name, "value": n} for row in timed for name, n in AMD_COUNTERS.items()
        ],
    }
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for view, rows in views.items():
            database.execute(f"CREATE TABLE rocpd_{view}_0a1b ({quoted(*rows[0])})")
            database.execute(f"CREATE VIEW {view} AS SELECT * FROM rocpd_{view}_0a1b")
            places = ",".join(f":{column}" for column in rows[0])
            database.executemany(f"INSERT INTO rocpd_{view}_0a1b VALUES ({places})", rows)
    return path


# Every log has these samples: one idle, one at full speed, and two that heat holds back.
_SAMPLES = ((0, 40, 70.5, 345, False), (99, 70, 600.5, 1980, False), *[(99, 88, 650.25, 1485, True)] * 2)


def _log(header, row, footer=""):
    names = ("use", "heat", "power", "clock", "hot")
    return header + "".join(row(**dict(zip(names, sample, strict=True))) for sample in _SAMPLES) + footer


def _state(is_on):
    return "Active" if is_on else "Not Active"


def smi_csv(mark=".", units=True):
    def row(use, heat, power, clock, hot):
        watts = [f"{value:.2f}".replace(".", mark) for value in (power, 700)]
        cells = zip((use, heat, *watts, clock, 1980), (" %", "", " W", " W", " MHz", " MHz"), strict=True)
        readings = ", ".join(f"{value}{unit * units}" for value, unit in cells)
        return f"2026/03/04 10:00:01.250, 0, {H100['name']}, {readings}, 0x{0x20 * hot + (not use):016X}\n"

    header = "timestamp, index, name, utilization.gpu [%], temperature.gpu, power.draw [W], power.limit [W], "
    return _log(header + "clocks.current.sm [MHz], clocks.max.sm [MHz], clocks_event_reasons.active\n", row)


def smi_query(is_partitioned=False, limit="        Current Power Limit               : 700.00 W"):
    """A GPU that is partitioned gives no utilisation."""
    return _log(
        "",
        lambda use, heat, power, clock, hot: (
            f"""
==============NVSMI LOG==============

Driver Version                            : 570.86.15
Attached GPUs                             : 1
GPU 00000000:19:00.0
    Product Name                          : {H100["name"]}
    Clocks Event Reasons
        Idle                              : {_state(not use)}
        SW Power Cap                      : Not Active
        HW Slowdown                       : Not Active
            HW Thermal Slowdown           : Not Active
        SW Thermal Slowdown               : {_state(hot)}
    Clocks Event Reasons Counters
        SW Thermal Slowdown               : 5120 us
    Utilization
        GPU                               : {"N/A" if is_partitioned else f"{use} %"}
    Temperature
        GPU Current Temp                  : {heat} C
        GPU Shutdown Temp                 : 95 C
    GPU Power Readings
        Average Power Draw                : {power:.2f} W
{limit}
    Clocks
        SM                                : {clock} MHz
    Max Clocks
        SM                                : 1980 MHz
"""
        ),
    )


def _xml(use, heat, power, clock, hot):
    groups = {
        "clocks_event_reasons": {"clocks_event_reason_sw_thermal_slowdown": _state(hot)},
        "utilization": {"gpu_util": f"{use} %"},
        "temperature": {"gpu_temp": f"{heat} C", "gpu_temp_max_threshold": "95 C"},
        "gpu_power_readings": {"instant_power_draw": f"{power} W", "current_power_limit": "700.00 W"},
        "clocks": {"sm_clock": f"{clock} MHz"},
    }
    body = "".join(
        f"\t\t<{group}>\n" + "".join(f"\t\t\t<{k}>{v}</{k}>\n" for k, v in values.items()) + f"\t\t</{group}>\n"
        for group, values in groups.items()
    )
    return (
        f'<?xml version="1.0" ?>\n<nvidia_smi_log>\n\t<gpu id="00000000:19:00.0">\n{body}\t</gpu>\n</nvidia_smi_log>\n'
    )


def _amd_json(use, heat, power, clock, hot):
    readings = {"power_usage": (power, "W"), "hotspot_temperature": (heat, "C"), "gfx_clk": (clock, "MHz")}
    readings |= {"gfx": (use, "%"), "pviol": (0, "%"), "tviol": (100 * hot, "%")}
    return {"timestamp": 1790000000, "gpu": 0} | {k: {"value": n, "unit": unit} for k, (n, unit) in readings.items()}


WATCHING = "'CTRL' + 'C' to stop watching output:\n"
LOGS = {
    "nvidia-smi csv": smi_csv(),
    "nvidia-smi csv nounits": smi_csv(units=False),
    "nvidia-smi csv with decimal commas": smi_csv(","),
    "nvidia-smi -q": smi_query(),
    "nvidia-smi -q of a partitioned GPU": smi_query(is_partitioned=True),
    "nvidia-smi -q -x": _log("", _xml),
    "nvidia-smi dmon": _log(
        "# gpu    pwr  gtemp  mtemp     sm    mem   mclk   pclk  pviol  tviol\n"
        "# Idx      W      C      C      %      %    MHz    MHz      %   bool\n",
        lambda use, heat, power, clock, hot: (
            f"    0 {power:6.0f} {heat:6}      - {use:6}     30   2619 {clock:6}      0 {hot:6}\n"
        ),
    ),
    "amd-smi monitor": _log(
        WATCHING
        + " TIMESTAMP  GPU  XCP  POWER   GPU_T   MEM_T   GFX_CLK   GFX%   ENC%      VRAM_USAGE  PVIOL  TVIOL\n",
        lambda use, heat, power, clock, hot: (
            f"1790000000    0    0  {power:.0f} W   {heat} °C   50 °C  {clock:4} MHz  {use:3} %    N/A"
            f"    2.5/ 96.0 GB    0 %  {100 * hot:3} %\n"
        ),
    ),
    "amd-smi monitor --csv": _log(
        WATCHING + "timestamp,gpu,power_usage,hotspot_temperature,memory_temperature,gfx_clk,gfx,pviol,tviol\n",
        lambda use, heat, power, clock, hot: f"1790000000,0,{power},{heat},N/A,{clock},{use},0,{100 * hot}\n",
    ),
    "amd-smi monitor --json": _log(WATCHING, lambda **sample: json.dumps([_amd_json(**sample)], indent=4) + "\n"),
    "amd-smi monitor --json --file": json.dumps([_amd_json(*sample) for sample in _SAMPLES], indent=4),
    "amd-smi metric": _log(
        "",
        lambda use, heat, power, clock, hot: (
            f"""GPU: 0
    USAGE:
        GFX_ACTIVITY: {use} %
    POWER:
        SOCKET_POWER: {power:.0f} W
        THROTTLE_STATUS: N/A
    CLOCK:
        GFX_0:
            CLK: {clock} MHz
            MAX_CLK: 1980 MHz
    TEMPERATURE:
        EDGE: N/A
        HOTSPOT: {heat} °C
    THROTTLE:
        PPT_VIOLATION_ACTIVITY: 0 %
        SOCKET_THERMAL_VIOLATION_ACTIVITY: {100 * hot} %

"""
        ),
    ),
}
SMI_TABLE = """Wed Mar  4 10:00:01 2026
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 570.86.15              Driver Version: 570.86.15      CUDA Version: 12.8     |
|=========================================+========================+======================|
|   0  NVIDIA H100 80GB HBM3          On  |   00000000:19:00.0 Off |                    0 |
| N/A   71C    P0            698W /  700W |   40211MiB /  81559MiB |    100%      Default |
+-----------------------------------------+------------------------+----------------------+
"""

CUDA = """#define SIDE 32
// cudaDeviceSynchronize() is only mentioned here.
__global__ void flip(float* out, const float* in, int width) {
    __shared__ float tile[SIDE][SIDE];
    float kept[128];
    for (int k = 0; k < 4; ++k) {
        tile[threadIdx.y + 8 * k][threadIdx.x] = in[threadIdx.x * width + k] * 0.5;
    }
    __syncthreads();
    out[threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
"""
TRITON = """import triton
import triton.language as tl


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        acc += tl.load(x + start + tl.arange(0, BLOCK))
    tl.store(out, tl.sum(acc))
"""
