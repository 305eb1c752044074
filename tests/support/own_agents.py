"""Scripted models, and a way to call one tool as an agent would."""

import subprocess

from fusewright import Agent


def script(*turns):
    """A model callback. A turn is text, a call as (name, arguments), or a list of calls. It keeps what it is sent."""

    def model(messages, tools):
        model.seen.append(messages)
        model.offered = [tool["function"]["name"] for tool in tools]
        turn = turns[min(len(model.seen), len(turns)) - 1]
        if isinstance(turn, str):
            return {"content": turn, "usage": {"output_tokens": 1000}}
        calls = [turn] if isinstance(turn, tuple) else turn
        return {"tool_calls": [{"name": name, "arguments": arguments} for name, arguments in calls]}

    model.seen = []
    model.results = lambda: [message["content"] for message in model.seen[-1] if message["role"] == "tool"]
    return model


def caller(**card):
    """Whatever needs approval gets it, unless the card has an `approver` of its own."""
    card = {"approver": lambda approval: True} | card
    agent = Agent("caller", handler=lambda context, name: context.call_tool(name, context.data), **card)

    def call(name, /, **arguments):
        result = agent.run(name, data=arguments)
        return result.message or result.data

    call.agent = agent
    return call


def git(folder, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", *identity, "-C", folder, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def remote_with_a_commit(bare):
    """Each push that it takes adds a line to its file `pushes`, even one that changes nothing but a branch."""
    seed = bare.with_name("seed")
    git(bare.parent, "init", "--quiet", "--initial-branch=main", seed.name)
    (seed / "README").write_text("kernels\n")
    git(seed, "add", ".")
    git(seed, "commit", "--quiet", "--message=Start")
    git(bare.parent, "clone", "--quiet", "--bare", seed.name, bare.name)
    (hook := bare / "hooks/post-receive").parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\ncat >> pushes\n")
    hook.chmod(0o755)
    return bare
