# Each counter that analysis uses, and what Nsight Compute and rocprofv3 call it: metrics, then labels of the details
# page, then estimates of Nsight's rules. The first that a file has is used. `name * N` scales it, and `name [%]`
# insists on a unit. Times are read in seconds and sizes in bytes.
counters:
  duration_s: [gpu__time_duration.sum, gpu__time_duration.avg, gpu__time_active.sum, Duration]
  compute_pct: [sm__throughput.avg.pct_of_peak_sustained_elapsed, Compute (SM) Throughput, "SM [%]", "Compute (SM) [%]", VALUBusy]
  memory_pct:
    [gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed, "Memory Throughput [%]", "Memory [%]", MemUnitBusy]
  dram_pct:
    - gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed
    - dram__throughput.avg.pct_of_peak_sustained_elapsed
    - DRAM Throughput
    - SOL DRAM
    - SOL FB
  l2_pct: [lts__throughput.avg.pct_of_peak_sustained_elapsed, L2 Cache Throughput, SOL L2 Cache, SOL L2]
  l1_pct:
    - l1tex__throughput.avg.pct_of_peak_sustained_active
    - l1tex__throughput.avg.pct_of_peak_sustained_elapsed
    - L1/TEX Cache Throughput
    - SOL L1/TEX Cache
    - SOL TEX
    - vL1dCacheUtil
  shared_pct: [l1tex__data_pipe_lsu_wavefronts_mem_shared.sum.pct_of_peak_sustained_elapsed, LdsUtil]
  dram_bytes_per_s: [dram__bytes.sum.per_second, "Memory Throughput [byte/s]"]
  dram_bytes: [dram__bytes.sum]
  dram_read_bytes: [dram__bytes_read.sum, FETCH_SIZE * 1024, FetchSize * 1024]
  dram_written_bytes: [dram__bytes_write.sum, WRITE_SIZE * 1024, WriteSize * 1024]
  l2_bytes: [lts__t_bytes.sum, lts__t_sectors.sum * 32]
  l1_bytes: [l1tex__t_bytes.sum, l1tex__t_sectors.sum * 32]
  l1_hit_pct: [l1tex__t_sector_hit_rate.pct, L1/TEX Hit Rate, L1 Hit Rate]
  l2_hit_pct: [lts__t_sector_hit_rate.pct, L2 Hit Rate, L2CacheHit]
  l2_hits: [TCC_HIT_sum, TCC_HIT, GL2C_HIT_sum]
  l2_misses: [TCC_MISS_sum, TCC_MISS, GL2C_MISS_sum]
  sectors: [memory_l2_theoretical_sectors_global]
  ideal_sectors: [memory_l2_theoretical_sectors_global_ideal]
  load_sectors: [l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum]
  load_requests: [l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum]
  uncoalesced_gain_pct: [rule UncoalescedGlobalAccess]
  bank_conflicts:
    - l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum
    - l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum
    - SQ_LDS_BANK_CONFLICT
    - SQC_LDS_BANK_CONFLICT
  shared_accesses:
    - l1tex__data_pipe_lsu_wavefronts_mem_shared.sum
    - l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum
    - SQ_LDS_IDX_ACTIVE
    - SQC_LDS_IDX_ACTIVE
  conflicts_per_access: [LdsBankConflict]
  bank_stall_pct: [LDSBankConflict, rule SharedMemoryConflicts, rule UncoalescedSharedAccess]
  tlb_misses: [TCP_UTCL1_TRANSLATION_MISS_sum, TCP_UTCL1_TRANSLATION_MISS]
  tlb_hits: [TCP_UTCL1_TRANSLATION_HIT_sum, TCP_UTCL1_TRANSLATION_HIT]
  host_bytes: [lts__t_sectors_aperture_sysmem.sum * 32, lts__t_sectors_srcunit_tex_aperture_sysmem_lookup_miss.sum * 32]
  occupancy_pct: [sm__warps_active.avg.pct_of_peak_sustained_active, Achieved Occupancy, OccupancyPercent]
  possible_occupancy_pct: [sm__maximum_warps_per_active_cycle_pct, Theoretical Occupancy]
  registers: [launch__registers_per_thread, Registers Per Thread, VGPR_Count, Arch_VGPR_Count]
  accumulation_registers: [Accum_VGPR_Count]
  spilled_bytes: [Scratch_Size, Private_Segment_Size]
  local_sectors: [l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum, memory_l2_theoretical_sectors_local]
  spill_requests: [derived__local_spilling_requests, Local Memory Spilling Requests]
  shared_bytes: [launch__shared_mem_per_block_static, Static Shared Memory Per Block, LDS_Block_Size, Group_Segment_Size, LDS_Size]
  dynamic_shared_bytes: [launch__shared_mem_per_block_dynamic, Dynamic Shared Memory Per Block]
  threads: [launch__block_size, Block Size]
  blocks: [launch__grid_size, Grid Size]
  waves: [launch__waves_per_multiprocessor, Waves Per SM]
  processors: [device__attribute_multiprocessor_count, launch__sm_count, "# SMs"]
  matrix_pct:
    - sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active
    - sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed
    - sm__pipe_tensor_op_hmma_cycles_active.avg.pct_of_peak_sustained_active
    - sm__inst_executed_pipe_tensor_op_hmma.avg.pct_of_peak_sustained_active
    - Tensor (All)
    - MfmaUtil
  matrix_instructions: [sm__inst_executed_pipe_tensor.sum, SQ_INSTS_MFMA]
  float64_pct: [sm__pipe_fp64_cycles_active.avg.pct_of_peak_sustained_active, FP64]
  float64_gain_pct: [rule SOLFPRoofline]
  fused_multiply_adds: [smsp__sass_thread_inst_executed_op_ffma_pred_on.sum, sm__sass_thread_inst_executed_op_ffma_pred_on.sum]
  adds: [smsp__sass_thread_inst_executed_op_fadd_pred_on.sum, sm__sass_thread_inst_executed_op_fadd_pred_on.sum]
  multiplies: [smsp__sass_thread_inst_executed_op_fmul_pred_on.sum, sm__sass_thread_inst_executed_op_fmul_pred_on.sum]
  matrix_flops: [MfmaFlops]

# Those that a comparison of two runs shows, and what it calls them.
compared:
  compute_pct: compute
  memory_pct: memory
  dram_pct: DRAM
  matrix_pct: matrix units
  float64_pct: float64 units
  occupancy_pct: occupancy
  l1_hit_pct: L1 hits
  l2_hit_pct: L2 hits
  dram_read_bytes: bytes read
  dram_written_bytes: bytes written
  sectors: sectors
  bank_conflicts: bank conflicts
  registers: registers
  spilled_bytes: bytes spilled
  shared_bytes: bytes of shared memory
  threads: threads in a block
  blocks: blocks

# Columns and keys of nvidia-smi and amd-smi, in lower case with `_` between words; nested keys are joined. Each is a
# regular expression, matched whole. Of a reading, the first that a log has is used; of a reason, all.
readings:
  gpu: ['index', 'gpu', 'gpu_id', '(gpu_)?uuid', 'pci_bus_id']
  name: ['(gpu_|product_)?name', '(asic_)?market_name']
  temperature:
    - temperature_gpu(_current_temp|_temp)?|g?temp|gpu_t(emp)?
    - hotspot_temperature|(temperature_)?hotspot
    - (temperature_)?edge
  power:
    - power_draw|pwr|power(_usage)?|(power_)?(average_|current_)?socket_power
    - power_draw_(average|instant)|(gpu_)?power_readings_(average_|instantaneous_|instant_)?power_draw
  limit: ['enforced_power_limit', 'power_limit|pwr_cap|max_power', '(gpu_)?power_readings_(gpu_ceiling_power_limit_)?(current_|enforced_)?power_limit']
  clock: ['clocks_(current_)?sm(_clock)?', 'clocks_(current_)?gr(aphics)?(_clock)?', 'pclk|gfx_cl(oc)?k|(clock_)?gfx_0_clk']
  top_clock: ['(clocks_max|max_clocks)_(sm|gr|graphics)(_clock)?', '(clock_)?gfx_0_max_clk']
  utilization: ['utilization_gpu(_util)?|sm|gfx(_util|_pct)?|(usage_)?gfx_(activity|usage)']
  mask: ['clocks_(event|throttle)_reasons_active']
reasons:
  thermal: ['clocks_(event|throttle)_reasons_(?!counters).*thermal_slowdown', '(\w+_)?tviol', '\w*(prochot|thermal)_violation_activity']
  power: ['clocks_(event|throttle)_reasons_(?!counters).*(sw_power_cap|power_brake_slowdown)', pviol, '\w*ppt_violation_activity']
  unexplained: ['clocks_(event|throttle)_reasons_(\w+_reason_)?hw_slowdown', '(power_)?throttle_status']
  idle: ['clocks_(event|throttle)_reasons_(\w+_reason_)?(gpu_)?idle']
# NVML's bits.
masks: {thermal: 0x60, power: 0x84, unexplained: 0x08, idle: 0x01}
