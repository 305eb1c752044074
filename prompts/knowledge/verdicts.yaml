# How a verdict is narrated: what its evidence is worth, and where to look when a gate has failed.
evidence:
  measured: it ran on the target device.
  emulated: its values were checked on the CPU, and it compiles for the target. It has no time.
  compiled: it compiles for the target, and its values were not checked. That is no pass.
  unchecked: it was neither run nor compiled. That is no pass.
gates:
  build: The file must import, and `ModelNew` must take the reference's constructor arguments.
  compile: The target's compiler refuses it, or it asks for more shared memory or threads than the target has.
  values: The input set and the first wrong element are the clues. An element at the end of a row points to a tail or a mask; large or shifted inputs, to overflow or cancellation.
  shapes: It is wrong at another size, so look for one that is assumed to divide by a tile.
  largest shapes: It fails only at the problem's full size, so look for an index that overflows or a grid that is too large.
  processors: It fails with another number of processors, so look at how the work is divided among them.
  sizes: It is wrong at another size that the hints allow, so look for one that is assumed to divide by a tile.
  behaviour: Its first results were right. Look for state that outlives a call, a race, or an access outside its tensors.
  own work: PyTorch does arithmetic that the kernel should. Write it in the kernel, or admit it with `--allow-op`.
  timing: Its timed calls were wrong, or its clock disagrees with the supervisor's. Slowness alone never fails this gate.
  regression: It is right, but has lost ground. Give the earlier receipt as a baseline to see how much.
  anchor: The gates passed it, and your own test did not.
