"""Merges the digests of several files about one run."""

from collections import defaultdict
from collections.abc import Sequence

from agent_runtime.analysis.digest import Device, Digest, Kernel
from agent_runtime.analysis.readers.operators import short_name
from agent_runtime.errors import InputError


def rivals(digests: Sequence[Digest]) -> list[Digest]:
    """Returns the digests that each time a whole run in the same way, and so cannot be parts of one run."""
    by_way = defaultdict(list)
    for digest in digests:
        if digest.kernels_us:
            by_way["timeline" if digest.timeline else "judged" if digest.judged else "counters"].append(digest)
    return next((some for some in by_way.values() if len(some) > 1), [])


def merged(digests: Sequence[Digest]) -> Digest:
    """The kernels are those of the timeline, if there is one. Other files add their counters, by name."""
    if len(digests) == 1:
        return digests[0]
    if same := rivals(digests):
        names = " and ".join(digest.origins[0].name for digest in same[:3] if digest.origins)
        raise InputError(f"{names} each time a whole run; analyse one at a time, or give one as the other's baseline")
    main, *others = sorted(digests, key=lambda d: (not d.timeline, bool(d.judged), not d.kernels_us, not d.kernels))
    kernels, notes = list(main.kernels), [note for digest in digests for note in digest.notes]
    for other in others:
        if counted := [kernel for kernel in other.kernels if kernel.counters]:
            joined = [_with_counters(kernel, counted) for kernel in kernels]
            if joined == kernels and other.origins:
                notes.append(f"No kernel of {other.origins[0].name} is in the other files, so its counters are unused.")
            kernels = joined
    devices = [digest.device.model_dump(exclude_defaults=True) for digest in (*reversed(others), main)]
    own = [device for device in devices if not main.device.vendor or device.get("vendor") == main.device.vendor]
    return Digest(
        origins=tuple(origin for digest in digests for origin in digest.origins),
        device=Device.model_validate({key: value for device in own for key, value in device.items()}),
        kernels=tuple(kernels),
        timeline=main.timeline,
        monitored=tuple(gpu for digest in digests for gpu in digest.monitored),
        code=tuple(code for digest in digests for code in digest.code),
        judged=tuple(judged for digest in digests for judged in digest.judged),
        notes=tuple(notes),
    )


def _with_counters(kernel: Kernel, counted: Sequence[Kernel]) -> Kernel:
    """Adds the counters of the matching kernel. Profilers print templates differently, and grids must agree."""
    name, blocks = short_name(kernel.name), kernel.counters.get("blocks")
    same = [
        k for k in counted if short_name(k.name) == name and (not blocks or k.counters.get("blocks", blocks) == blocks)
    ]
    found = min(
        same, key=lambda other: (other.name != kernel.name, abs(other.typical_us - kernel.typical_us)), default=None
    )
    if not found:
        return kernel
    # A trace's shared memory is the static and the dynamic together.
    whole = {"dynamic_shared_bytes": 0.0} if "shared_bytes" in kernel.counters else {}
    return kernel.model_copy(update={"counters": found.counters | whole | kernel.counters})
