# Nominal peaks, without sparsity. The first entry whose pattern is in the device's name applies.
#   memory, link and host are in GB/s; link is all of a GPU's links to its peers, and host its PCIe, each one way.
#   The rest are in TFLOP/s: float32 on the vector units, and the others on matrix units where there are any.
products:
  GH200: {architecture: sm_90, memory: 4000, float64: 67, float32: 67, tf32: 495, half: 989, float8: 1979, link: 450, host: 450}
  H200: {architecture: sm_90, memory: 4800, float64: 67, float32: 67, tf32: 495, half: 989, float8: 1979, link: 450, host: 64}
  H100 NVL: {architecture: sm_90, memory: 3900, float64: 60, float32: 60, tf32: 418, half: 835, float8: 1671, link: 300, host: 64}
  H100.PCIe: {architecture: sm_90, memory: 2000, float64: 51, float32: 51, tf32: 378, half: 756, float8: 1513, link: 64, host: 64}
  H100: {architecture: sm_90, memory: 3350, float64: 67, float32: 67, tf32: 495, half: 989, float8: 1979, link: 450, host: 64}
  \bB200: {architecture: sm_100, memory: 8000, float64: 37, float32: 75, tf32: 1125, half: 2250, float8: 4500, link: 900, host: 64}
  A100.80GB.PCIe: {architecture: sm_80, memory: 1935, float64: 19.5, float32: 19.5, tf32: 156, half: 312, link: 32, host: 32}
  A100.PCIe: {architecture: sm_80, memory: 1555, float64: 19.5, float32: 19.5, tf32: 156, half: 312, link: 32, host: 32}
  A100.*80GB|A100-PG509-210: {architecture: sm_80, memory: 2039, float64: 19.5, float32: 19.5, tf32: 156, half: 312, link: 300, host: 32}
  A100\b: {architecture: sm_80, memory: 1555, float64: 19.5, float32: 19.5, tf32: 156, half: 312, link: 300, host: 32}
  A10G: {architecture: sm_86, memory: 600, float32: 35, tf32: 35, half: 70, link: 32, host: 32}
  A10\b: {architecture: sm_86, memory: 600, float32: 31.2, tf32: 62.5, half: 125, link: 32, host: 32}
  RTX A6000: {architecture: sm_86, memory: 768, float32: 38.7, tf32: 77.4, half: 155, link: 32, host: 32}
  RTX 3090$: {architecture: sm_86, memory: 936, float32: 35.6, tf32: 35.6, half: 71, link: 32, host: 32}
  L40S: {architecture: sm_89, memory: 864, float32: 91.6, tf32: 183, half: 362, float8: 733, link: 32, host: 32}
  \bL4\b: {architecture: sm_89, memory: 300, float32: 30.3, tf32: 60, half: 121, float8: 242, link: 32, host: 32}
  RTX 4090$: {architecture: sm_89, memory: 1008, float32: 82.6, tf32: 82.6, half: 165, float8: 330, link: 32, host: 32}
  RTX 5090$: {architecture: sm_120, memory: 1792, float32: 104.8, tf32: 104.8, half: 209.5, float8: 419, link: 64, host: 64}
  \bT4\b: {architecture: sm_75, memory: 320, float32: 8.1, half: 65, link: 16, host: 16}
  V100.PCIE: {architecture: sm_70, memory: 900, float64: 7, float32: 14, half: 112, link: 16, host: 16}
  V100\b: {architecture: sm_70, memory: 900, float64: 7.8, float32: 15.7, half: 125, link: 150, host: 16}
  MI355X: {architecture: gfx950, memory: 8000, float64: 78.6, float32: 157, half: 2500, float8: 5000, link: 538, host: 64}
  MI350X: {architecture: gfx950, memory: 8000, float64: 72.1, float32: 144, half: 2300, float8: 4600, link: 538, host: 64}
  MI325X: {architecture: gfx942, memory: 6000, float64: 163, float32: 163, tf32: 654, half: 1307, float8: 2615, link: 448, host: 64}
  MI300X: {architecture: gfx942, memory: 5300, float64: 163, float32: 163, tf32: 654, half: 1307, float8: 2615, link: 448, host: 64}
  MI300A: {architecture: gfx942, memory: 5300, float64: 123, float32: 123, tf32: 490, half: 981, float8: 1961, link: 384}
  # One of the two dies, each of which is a device.
  MI250: {architecture: gfx90a, memory: 1638, float64: 47.9, float32: 47.9, half: 191.5, link: 350, host: 32}
  MI210: {architecture: gfx90a, memory: 1638, float64: 45.3, float32: 45.3, half: 181, link: 150, host: 32}

# What one multiprocessor or compute unit holds. Its registers are in four files, each shared by the warps on it:
# `registers` is a file's size for one lane. `reserved` shared memory is added to each block's.
architectures:
  sm_70: {warp: 32, warps: 64, blocks: 32, registers: 512, shared: 98304, reserved: 0}
  sm_75: {warp: 32, warps: 32, blocks: 16, registers: 512, shared: 65536, reserved: 0}
  sm_80: {warp: 32, warps: 64, blocks: 32, registers: 512, shared: 167936, reserved: 1024}
  sm_86: {warp: 32, warps: 48, blocks: 16, registers: 512, shared: 102400, reserved: 1024}
  sm_89: {warp: 32, warps: 48, blocks: 24, registers: 512, shared: 102400, reserved: 1024}
  sm_90: {warp: 32, warps: 64, blocks: 32, registers: 512, shared: 233472, reserved: 1024}
  sm_100: {warp: 32, warps: 64, blocks: 32, registers: 512, shared: 233472, reserved: 1024}
  sm_120: {warp: 32, warps: 48, blocks: 24, registers: 512, shared: 102400, reserved: 1024}
  gfx90a: {warp: 64, warps: 32, blocks: 32, registers: 512, shared: 65536, reserved: 0}
  gfx942: {warp: 64, warps: 32, blocks: 32, registers: 512, shared: 65536, reserved: 0}
  gfx950: {warp: 64, warps: 32, blocks: 32, registers: 512, shared: 163840, reserved: 0}
