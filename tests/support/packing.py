"""Writes the folder that `optimize` would, without its tuning and timing."""

from agent_runtime.contracts.jobs import AssembleJob
from agent_runtime.contracts.problem import Problem, sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler import compile_graph
from gpu_runner.problem.source import embeddable


def write_folder(folder, source, machine, problem="scaled.py", **fields):
    fields = {"outcome": "kernel", "dsl": "cpp", "eval": False, "author": "generator", **fields}
    receipt = Receipt(
        fusewright="0",
        run_id="run",
        created="",
        summary="",
        problem=problem,
        problem_sha256="",
        kernel_sha256=sha256(source),
        sizes={},
        input_shapes=(),
        machine=machine,
        **fields,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.py").write_text(source)
    (folder / "receipt.json").write_text(receipt.model_dump_json())
    return folder


def kernel_folder(runner, folder, text, code=None, dsl="cpp", **modes):
    """The kernel is the generator's, or made from an LLM's `code`."""
    inspection = runner.inspect(Problem(source=text, dsl=dsl, **modes))
    prepared, graph = inspection.prepared, inspection.graph
    if code:
        source = runner.assemble(AssembleJob(prepared=prepared, graph=graph, code=code)).source
    else:
        source = compile_graph(graph, dsl, Schedule(), embeddable(prepared.problem.source)).source
    author = "model" if code else "generator"
    return write_folder(folder, source, prepared.machine, f"{folder.name}.py", author=author, dsl=dsl, **modes)
