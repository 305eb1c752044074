# Where analysis draws its lines. These are rules of thumb, and each finding gives the figure that was held to them.

# Time
long_gap_us: 1000           # A shorter pause between kernels is dispatch; a longer one is the host doing something else.
tiny_kernel_us: 5           # A GPU's kernel takes about half of this with nothing to do.
tiny_operator_us: 10        # Likewise an operator on a CPU, under the profiler.
tiny_bytes: 65536           # With no more than this to move and `tiny_flops` to do, a call is all overhead
tiny_flops: 1000000
slow_call_us: 100           # unless it takes longer than this.
worth_a_word: 0.02          # The least share of the run that gets a finding.

# Roofline
saturated_pct: 60           # With neither compute nor memory this busy, a kernel is waiting on latency.
attainable: 0.8             # What a tuned kernel reaches of a peak.
cpu_ridge: 8                # Operations for each byte at which products stop being bound by memory, when no peaks
gpu_ridge: 50               # are known.
half_precision_gain: 2      # Of a float32 product in bfloat16, when no peaks are known.

# Occupancy and memory
low_occupancy_pct: 40
many_registers: 128
idle_matrix_pct: 5
low_hit_pct: 30
conflicted_share: 0.1
wasted_sector_share: 0.2
tlb_miss_share: 0.05
fresh_pages_bytes: 33554432 # glibc maps a block this large anew each time, so every page of it faults.
pinned_gain: 2              # Of a copy from pinned memory over one from pageable memory.

# Monitors
busy_pct: 10
throttled_share: 0.05
at_limit: 0.97
hot_c: {nvidia: 83, amd: 95}
slowed_clock: 0.95

# Two runs
least_change: 0.07          # Less is what two quiet runs of one program differ by.
least_share: 0.01           # Of a kernel in its run, for it to get a verdict.
least_wait_share: 0.05      # Of the run, for a change in the time between kernels to get one.
scatter_margin: 1           # On a CPU, a change must also exceed this many times the other operators' scatter.
unsteady_margin: 3          # And this many times the disagreement between its own faster and slower calls.
in_step: 0.015              # Operators that scatter by less have not been disturbed, even if they all moved.
few_calls: 3                # On a CPU, a time from fewer calls
few_calls_change: 0.5       # must change by this much, unless the other operators are in step.
other_length: 1.5           # With no steps marked, a run with this many times every call was only recorded for longer.
