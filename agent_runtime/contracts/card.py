"""What a card says: who an agent is, what it may do, and how far."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from agent_runtime.contracts.base import Declared
from agent_runtime.contracts.conversation import Level
from agent_runtime.units import Size

Effect = Literal["read", "write", "external"]
Scope = Literal["session", "agent", "team"]
ANYONE = "anyone"


def checked_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", text):
        raise ValueError(f"{text[:70]!r} is not a name: use up to 63 letters, digits, - and _")
    return text


def _listed(given: Any) -> Any:
    return [part.strip() for part in given.split(",") if part.strip()] if isinstance(given, str) else given


Name = Annotated[str, AfterValidator(checked_name)]
Listed = BeforeValidator(_listed)
Words = Annotated[tuple[str, ...], Listed]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
Url = Annotated[str, Field(pattern=r"^https?://[^/\s]")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class Limits(Declared):
    """The limits on one message. What its delegates spend counts towards `tokens`, `usd` and `seconds`."""

    tool_calls: PositiveInt = 50
    turns: PositiveInt = 12
    depth: PositiveInt = 4
    tokens: PositiveInt | None = None
    usd: PositiveFloat | None = None
    seconds: PositiveFloat | None = None
    approval_s: float = Field(default=86_400, gt=0, le=30 * 86_400)
    history_tokens: int = Field(default=8000, ge=0)
    code_s: PositiveFloat = 5
    code_memory: Annotated[int, Size, Field(ge=1_000_000)] = 64_000_000


class Http(Declared):
    allow: Words = ()
    """Each entry is `host`, `*.domain` or `*`, with an optional port."""
    private: Words = ()
    """Hosts that are allowed though their address is not public."""
    tokens: dict[str, Variable] = {}
    """Maps a host to the variable that holds its bearer token."""
    max_size: Annotated[int, Size, Field(gt=0, le=20_000_000)] = 1_000_000
    timeout_s: PositiveFloat = 20


class Search(Declared):
    engine: Literal["searxng", "brave"]
    url: Url | None = None
    key_variable: Variable = "BRAVE_API_KEY"

    @model_validator(mode="after")
    def _has_an_endpoint(self) -> Self:
        if self.engine == "searxng" and not self.url:
            raise ValueError("searxng needs a `url`")
        return self


class Git(Declared):
    remotes: Words = ()
    token_variable: Variable | None = None
    """The variable that holds a token for the remotes that use HTTP."""
    timeout_s: PositiveFloat = 120


class McpServer(Declared):
    command: str | None = None
    args: tuple[Text, ...] = ()
    env: dict[Variable, Text | None] = {}
    """A variable with no value is passed on from the agent's own environment."""
    url: Url | None = None
    token_variable: Variable | None = None
    tools: Words | None = None
    timeout_s: PositiveFloat = 120

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, given: Any) -> Any:
        """Accepts a command with its arguments as a line or a list, and variables by name alone."""
        if not isinstance(given, dict):
            return given
        command, names = given.get("command"), _listed(given.get("env"))
        words = shlex.split(command) if isinstance(command, str) and "args" not in given else command
        if isinstance(words, list | tuple) and words:
            given = given | {"command": words[0], "args": [*words[1:], *(given.get("args") or ())]}
        return given | {"env": dict.fromkeys(map(str, names))} if isinstance(names, list | tuple) else given

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a `command` or a `url`")
        return self


class Card(Declared):
    name: Name
    description: str
    capabilities: Words = ()
    confidence: float = Field(default=0.5, ge=0, le=1)
    scopes: Annotated[tuple[Effect, ...], Listed] = ("read",)
    """The effects that its tools may have."""
    tools: Words = ()
    approve: Words = ()
    waive: Words = ()
    """Tools, sets or MCP servers that may delete or reach outside without asking."""
    delegates: Words = ()
    model: Level = "standard"
    skills: Annotated[tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = ()
    memory: Annotated[tuple[Scope, ...], Listed] = ("session", "agent", "team")
    """The scopes that it recalls from and may write to."""
    parallel_tools: bool = False
    workspace: str | None = None
    limits: Limits = Limits()
    http: Http = Http()
    search: Search | None = None
    git: Git = Git()
    mcp: dict[Name, McpServer] = {}
    role: str
    file: str = ""

    def may_delegate_to(self, name: str) -> bool:
        return name in self.delegates or bool({ANYONE, "*"} & set(self.delegates))
