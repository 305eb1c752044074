"""This gate checks that the kernel imports, compiles, and constructs from the reference's arguments."""

from gpu_runner.verify.context import Gate, VerificationContext


class Build(Gate):
    name = "build"

    def run(self, context: VerificationContext) -> str:
        if context.job.timing and not context.emulated:
            context.start_baselines()
        context.load_candidate()
        return "imported and constructed"
