"""`backward` reaches every way of asking for a kernel or a verdict, and no run that did not ask for it."""

import pytest

from agent_runtime.contracts.messages import Optimize
from agent_runtime.contracts.problem import BACKWARD_HELP, Problem
from agent_runtime.contracts.steps import Plan
from agent_runtime.core.skills import load_skills
from fusewright.mcp.tools import every_tool
from orchestrator.api.operations.runs import Order, Verify
from orchestrator.storage.recall import key_of
from orchestrator.storage.run_folder import RunFolder
from tests.support.paths import STORED


def stored_inspection(**options):
    record = RunFolder.open(STORED / "v1/run").record()
    plan = record.results[f"{record.run.id}.0.planner"]
    plan["inspection"]["prepared"]["problem"] |= options
    return Plan.model_validate(plan).inspection


@pytest.mark.parametrize("backward", [False, True])
def test_requests_carry_it(backward):
    assert Order(source="p", backward=backward).problem().backward == backward
    assert Optimize.of(Problem(source="p", backward=backward)).backward == backward
    assert Verify(problem="p", kernel="k", backward=backward).request().problem.backward == backward


def test_the_mcp_tools_describe_it():
    schemas = {tool.name: tool.schema for tool in every_tool()}
    for name in ("optimize", "verify"):
        assert schemas[name]["properties"]["backward"]["description"] == BACKWARD_HELP


def test_kernels_for_training_and_for_inference_are_remembered_apart():
    keys = {key_of(stored_inspection(backward=b, freeze=f)).digest for b in (False, True) for f in (False, True)}
    assert len(keys) == 4


@pytest.mark.parametrize("backward", [False, True])
def test_only_a_run_for_training_is_offered_the_skill(backward):
    machine, skills = stored_inspection().prepared.machine, load_skills()
    for dsl in ("cpp", "triton"):
        assert skills["autograd-functions"].suits(dsl, machine, "write", backward=backward) == backward
        assert skills[f"{dsl}-kernels"].suits(dsl, machine, "write", backward=backward)
