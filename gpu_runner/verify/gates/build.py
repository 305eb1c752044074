"""The kernel imports, compiles, and constructs from the reference's arguments."""

from gpu_runner.verify.context import Bench


class Build:
    name = "build"

    def applies(self, bench: Bench) -> bool:
        return True

    def run(self, bench: Bench) -> str:
        if bench.job.timing and not bench.emulated:
            bench.start_baselines()
        bench.load_candidate()
        return "imported and constructed"
