"""Replaces attention with template kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from agent_runtime.contracts.graph import Graph, Node, Value
from agent_runtime.contracts.schedule import LARGE_PRODUCT, RIVALLED, SDPA
from gpu_runner.compiler.ir.attention import Attention, AttentionGradients, FlashAttention
from gpu_runner.compiler.ir.index import ONE
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.passes.attention.library import library_attention
from gpu_runner.compiler.passes.decoding import FEW_ROWS, for_decoding
from gpu_runner.compiler.passes.fuse import ExternCall, Program
from gpu_runner.compiler.passes.rewriting import as_argument, live_nodes
from gpu_runner.compiler.passes.templates.attention_gradients import in_two_kernels, with_gradients_nest
from gpu_runner.compiler.passes.templates.epilogues import Dataflow, Step, fused_nest, reading_order, result_view

Choice = Literal["library", "own", "faster"]


def with_flash_attention(program: Program, sdpa: Choice, for_gpu: bool, native_bfloat16: bool) -> Program:
    """Replaces the calls that `with_attention_nodes` made. `sdpa` says what runs `scaled_dot_product_attention`."""
    flow, replaced = Dataflow(program.steps, program.results), dict[int, Sequence[Step]]()
    names = Names(b.name for b in (*program.inputs, *(b for step in program.steps for b in step.writes)))
    backward: list[tuple[ExternCall, AttentionGradients]] = []
    for call in program.steps:
        if not isinstance(call, ExternCall) or not (flash := _template(call, sdpa, for_gpu)):
            continue
        if isinstance(flash, AttentionGradients):
            backward.append((call, flash))
            continue
        assert isinstance(flash, FlashAttention)
        if op_of(call.node) == SDPA and native_bfloat16 and _is_long_bfloat16(call):
            continue
        if op_of(call.node) == SDPA and sdpa == "faster":
            rival = tuple(for_decoding(fused_nest(call, replace(flash, is_rival=True), None), names))
            replaced[id(call)] = [replace(call, rival=rival, why=call.why.model_copy(update={"reason": RIVALLED}))]
            continue
        reader = flow.sole_reader(call)
        if reader and (nest := _with_epilogue(call, flash, reader, for_gpu)):
            flow.merge([call, reader], nest)
        else:
            flow.merge([call], nest := fused_nest(call, flash, None))
        if for_gpu:
            replaced[id(nest)] = for_decoding(nest, names)
    steps = [new for step in flow.steps for new in replaced.get(id(step), [step])]
    for call, gradients in backward:
        steps, nest = with_gradients_nest(steps, program.results, call, gradients)
        if for_gpu:
            steps = [new for step in steps for new in (in_two_kernels(nest, names) if step is nest else [step])]
    variants = tuple(with_flash_attention(variant, sdpa, for_gpu, native_bfloat16) for variant in program.variants)
    return replace(program, steps=steps, variants=variants)


def _is_long_bfloat16(call: ExternCall) -> bool:
    """Returns whether arithmetic sets the time, which the library does faster on a CPU with bfloat16 instructions."""
    rows = call.args["query"].shape[-2].example
    return call.writes[0].dtype == "bfloat16" and rows > FEW_ROWS and call.why.operations >= LARGE_PRODUCT


def _with_epilogue(call: ExternCall, flash: FlashAttention, reader: Nest, for_gpu: bool) -> Nest | None:
    if reading_order(reader, call.writes[0]) is None:
        return None
    nest = fused_nest(call, flash, reader)
    # A CPU's epilogue stores whole vectors along a row.
    return nest if for_gpu or all(store.offset.stride(nest.outer[-1]) == ONE for store in nest.stores) else None


def _template(call: ExternCall, sdpa: Choice, for_gpu: bool) -> Attention | None:
    if "written_out" in call.args:
        found: Attention = call.args["written_out"].template(call.args["operands"])
        return found
    if op_of(call.node) == SDPA and sdpa != "library":
        return library_attention(call.args, result_view(call).shape, for_gpu)
    return None


def with_grouped_heads(graph: Graph) -> Graph:
    """Where a model repeats heads of keys and values for `scaled_dot_product_attention`, gives it the originals."""
    producers = {result.name: node for node in graph.nodes for result in node.results if result}
    values = {given.value.name: given.value for given in graph.inputs}
    values |= {result.name: result for node in graph.nodes for result in node.results if result}

    def before_repeating(given: Any) -> Value | None:
        """Follows `x[:, :, None].expand(...).reshape(...)` back to `x[:, :, None]`."""
        path = [values[given["tensor"]]]
        for op in ("view", "clone", "expand"):
            if (node := producers.get(path[-1].name)) and op_of(node) == op:
                path.append(values[node.args["self"]["tensor"]])
        if len(path) < 3 or op_of(producers[path[-2].name]) != "expand":
            return None
        flat, wide, single = path[0].shape, path[-2].shape, path[-1].shape
        if (len(flat), len(wide)) != (4, 5) or single != (*wide[:2], 1, *wide[3:]):
            return None
        return path[-1] if (flat[0], *flat[2:]) == (wide[0], *wide[3:]) and path[0].dtype == path[-1].dtype else None

    def grouped(node: Node) -> list[Node]:
        if op_of(node) != SDPA or not node.results[0]:
            return [node]
        key, value = (before_repeating(node.args[role]) for role in ("key", "value"))
        query, *others = (values[node.args[role]["tensor"]] for role in ("query", "key", "value"))
        heads = {tensor.shape[:2] for tensor in (query, *others)}
        if not (key and value and key.shape[1] == value.shape[1] and len(heads) == 1 and len(query.shape) == 4):
            return [node]
        views, args = [], node.args | {"enable_gqa": True}
        for role, single in (("key", key), ("value", value)):
            name, shape = f"{node.results[0].name}~{role}", (*single.shape[:2], *single.shape[3:])
            given = {"self": {"tensor": single.name}, "size": list(map(as_argument, shape))}
            result = single.model_copy(update={"name": name, "shape": shape})
            views.append(Node(op="aten.view.default", args=given, results=(result,), line=node.line))
            args[role] = {"tensor": name}
        return [*views, node.model_copy(update={"args": args})]

    nodes = tuple(new for node in graph.nodes for new in grouped(node))
    nodes = live_nodes(graph, nodes) if len(nodes) > len(graph.nodes) else nodes
    return graph.model_copy(update={"nodes": nodes, "variants": tuple(map(with_grouped_heads, graph.variants))})
