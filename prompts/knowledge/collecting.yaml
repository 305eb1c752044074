# How to record what an input lacks, by vendor; `any` is for all others.
timeline:
  amd: rocprofv3 --kernel-trace --hip-runtime-trace --memory-copy-trace --output-format csv -d prof -- COMMAND
  any: 'with torch.profiler.profile(record_shapes=True) as p: ...; p.export_chrome_trace("trace.json")'
shapes:
  any: torch.profiler.profile(record_shapes=True)
allocations:
  any: torch.profiler.profile(profile_memory=True)
counters:
  amd: rocprofv3 --pmc VALUBusy MemUnitBusy OccupancyPercent MfmaUtil FETCH_SIZE L2CacheHit LDSBankConflict --output-format csv -d prof -- COMMAND
  cpu: perf stat -d -e page-faults COMMAND (to read by eye)
  any: ncu --set full --csv --page raw --log-file ncu.csv COMMAND
monitor:
  amd: amd-smi monitor --power-usage --temperature --gfx --violation --watch 1 --csv > smi.csv
  any: nvidia-smi --query-gpu=index,name,utilization.gpu,temperature.gpu,power.draw,power.limit,clocks.sm,clocks.max.sm,clocks_throttle_reasons.active --format=csv -l 1 > smi.csv
peaks:
  any: --device NAME, or --peak-gb-s and --peak-tflops
link:
  any: --device NAME, or --link-gb-s
source:
  any: add the kernel's source file
