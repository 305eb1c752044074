"""Decides which kept kernels may serve which places in a graph, and records why the others may not."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from agent_runtime.contracts.graph import Graph
from agent_runtime.errors import NoKernelError
from agent_runtime.units import counted
from fusewright.backend.kept.binding import binding_for, sizes_in_words
from fusewright.backend.kept.kept_call import KeptCall
from fusewright.backend.kept.matching import Flow, Match, Pattern
from fusewright.backend.kept.replacing import results_of
from fusewright.backend.kept_places import places
from fusewright.backend.options import Options
from gpu_runner.compiler.lowering.nodes import tensors_of
from orchestrator.storage.kernel_store import Damaged, Kept, KernelStore

NOT_ALLOWED = "model-written code was not allowed; the option allow_model_code (--allow-model-code) allows it"
_numbers = itertools.count(1)


@dataclass(eq=False)
class Uses:
    """What became of the kept kernels that one graph could have used."""

    calls: dict[str, KeptCall] = field(default_factory=dict)
    """The key is the name of the place."""
    notes: dict[str, None] = field(default_factory=dict)

    @property
    def at_work(self) -> list[KeptCall]:
        return [call for call in self.calls.values() if call.hits and not call.fault]

    def add(self, kept: Kept, pattern: Pattern, match: Match, trained: list[int]) -> str:
        """Returns the name of a new place for the kernel. Raises `NoKernelError`."""
        call = KeptCall(kept.id, kept.source, binding_for(kept, pattern, match, trained))
        shapes = [value.shape for _, value in match.inputs]
        if all(isinstance(size, int) for shape in shapes for size in shape) and not call.binding.serves(shapes):
            raise NoKernelError(f"it was verified for {call.binding.SIZES}")
        place = f"{kept.id}:{next(_numbers)}"
        self.calls[place] = places[place] = call
        return place

    def pass_over(self, kept: Kept, reason: str) -> None:
        self.notes[f"{kept.label} computes part of this graph and is not used, because {reason}"] = None

    def warn(self, note: str) -> None:
        self.notes[note] = None
        warnings.warn(f"Fusewright: {note}", RuntimeWarning, stacklevel=2)

    def lines(self) -> Iterator[str]:
        for label in dict.fromkeys(call.binding.LABEL for call in self.calls.values()):
            calls = [call for call in self.calls.values() if label == call.binding.LABEL]
            if working := [call for call in calls if not call.fault]:
                missed = sum(call.fallbacks for call in working)
                others = f"; {counted(missed, 'call')} at other sizes did not use it" if missed else ""
                fate = "is used in" if any(call.hits for call in working) else "has served no call yet in its"
                yield f"{label}, which a model wrote, {fate} {counted(len(working), 'place')}{others}"
            yield from dict.fromkeys(f"{label} is switched off, because {call.fault}" for call in calls if call.fault)
        yield from self.notes


def stored(uses: Uses, options: Options) -> list[Kept]:
    """Returns the kernels that are intact. Nothing tells what a damaged one computes, so each is mentioned."""
    entries = KernelStore().entries()
    for entry in entries:
        if isinstance(entry, Damaged) and options.allow_model_code:
            uses.warn(str(entry))
    return [entry for entry in entries if isinstance(entry, Kept)]


def patterns_of(kept: Kept, as_partitioned: bool = False) -> Iterator[Pattern]:
    """Yields a pattern for each set of shapes that the kernel serves. A kernel that trains has its operators both as
    they were exported and `as_partitioned` into a forward half."""
    for variant, graph in enumerate((kept.subject.graph, *kept.subject.graph.variants)):
        if not graph.training:
            yield Pattern(graph, graph.nodes, graph.outputs, variant)
        elif as_partitioned:
            yield Pattern(graph, graph.nodes, [graph.outputs[k] for k in graph.training.results], variant)
        else:
            yield Pattern(graph, graph.training.exported_nodes, graph.training.exported_outputs, variant)


def choose(
    kernels: list[Kept], target: Flow, options: Options, uses: Uses, take: Callable[[Kept, Pattern, Match], None]
) -> None:
    """Offers each match to `take`, which may refuse it by raising `NoKernelError`. Where two overlap, the kernel that
    computes more goes first, and then the one that gained the most."""
    patterns = [(kept, pattern) for kept in kernels for pattern in patterns_of(kept)]
    computed, replaced, refused = set[str](), set[str](), list[tuple[Kept, set[str], str]]()
    for kept, pattern in sorted(patterns, key=lambda pair: (-pair[1].operators, -_speedup(pair[0]))):
        for ways in pattern.matches(target):
            for match in sorted(ways, key=lambda way: not way.sizes_agree):
                inner = {result.name for result in results_of(match.nodes)}
                outputs = {value.name for _, value in match.outputs}
                if outputs & computed or inner & replaced:
                    continue
                try:
                    if reason := obstacle(kept, pattern.flow.graph, match, target, options):
                        raise NoKernelError(reason)
                    take(kept, pattern, match)
                except NoKernelError as error:
                    refused.append((kept, outputs, str(error)))
                else:
                    computed |= inner
                    replaced |= outputs
    told = set[tuple[str, frozenset[str]]]()
    # A reason that the user can do something about comes before one about another of the kernel's sets of shapes.
    for kept, outputs, reason in sorted(refused, key=lambda each: each[2].startswith("it was verified for")):
        if not outputs & computed and (kept.id, frozenset(outputs)) not in told:
            told.add((kept.id, frozenset(outputs)))
            uses.pass_over(kept, reason)


def obstacle(kept: Kept, graph: Graph, match: Match, target: Flow, options: Options) -> str:
    """Returns why the kernel may not serve the match, or nothing if it may."""
    receipt, here = kept.receipt, _target_of(target.graph.device)
    weights = [(given, target.inputs.get(value.name)) for given, value in match.inputs if not given.is_argument]
    if not match.sizes_agree:
        return f"it was verified for {sizes_in_words(graph)}, with the problem's own shapes of weights"
    if receipt.machine.target != here:
        return f"it was verified on {receipt.machine.target}, and this is {here}"
    if graph.updates or graph.aliases or (graph.training and graph.training.assignments):
        return "it updates an input in place, or returns a view of another tensor"
    if not match.inputs or any(_draws(node.op, node.args) for node in match.nodes):
        return "it draws random numbers, or has no inputs"
    if receipt.tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "it was verified with --tf32, and PyTorch is not set to use TF32"
    if receipt.freeze and not options.freeze:
        return "it was verified with --freeze, and the weights were not promised to stay as they are"
    if receipt.freeze and any(
        not own or own.is_argument or own.value.name in target.graph.updates for _, own in weights
    ):
        return "it may hold copies of its weights, and here one of them is computed, trained or updated"
    if any(own and bool(own.strides) != bool(given.strides) for given, own in weights):
        return "one of its weights has another layout here"
    return "" if options.allow_model_code else NOT_ALLOWED


def shares_work(match: Match, target: Flow) -> bool:
    """Whether the rest of the graph reads something from inside the match, which would then be computed twice."""
    given = {value.name for _, value in (*match.inputs, *match.outputs)}
    inside = {id(node) for node in match.nodes}
    inner = {result.name for result in results_of(match.nodes) if target.resolved(result.name) not in given}
    read = (name for node in target.nodes if id(node) not in inside for name in tensors_of(node))
    return not inner.isdisjoint([*read, *target.graph.outputs])


def _draws(op: str, args: dict[str, object]) -> bool:
    namespace, name, overload = op.split(".")
    tags = getattr(getattr(torch.ops.aten, name), overload).tags if namespace == "aten" else ()
    return torch.Tag.nondeterministic_seeded in tags and args.get("dropout_p") != 0


def _speedup(kept: Kept) -> float:
    timing = kept.receipt.timing
    return timing.baselines["eager"].speedup.median if timing else 0


@functools.cache
def _target_of(device: str) -> str:
    from gpu_runner.service.inspector import Inspector  # Only a process that finds a kept kernel needs it.

    return str(Inspector(device, "").machine(device)["target"])
