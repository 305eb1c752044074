"""Lowers a problem as for a GPU, and checks its Triton in the emulator, inside the test's own process."""

from gpu_runner.compiler import compile_graph
from gpu_runner.problem.source import embeddable
from tests.support.generating import SCHEDULES, Generated, generate


def for_a_gpu(source, schedule=SCHEDULES[0]):
    exported = generate(source)
    compiled = compile_graph(exported.program.graph.on("cuda"), "triton", schedule, embeddable(source))
    on_the_cpu = compiled.source.replace('device="cuda"', 'device="cpu"').replace("'cuda'", "'cpu'")
    return Generated(on_the_cpu, compiled.program, exported.reference)


def check_emulated(generated, *sets, other_batches=False):
    from tests.support.triton_on_cpu import interpreted

    with interpreted(generated) as model:
        generated.check(*sets, model=model, other_batches=other_batches)
