"""The base of every group of settings that is read from `FUSEWRIGHT_*` variables."""

from typing import Self

from pydantic import ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from agent_runtime.errors import InputError

PREFIX = "FUSEWRIGHT_"


class Environment(BaseSettings):
    """A field `port` is read from `FUSEWRIGHT_PORT`, and an empty variable counts as unset."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True, enable_decoding=False)

    @classmethod
    def read(cls) -> Self:
        """Reads the variables as they are now. Raises an `InputError` that names the first bad one."""
        try:
            return cls()
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            variable = name if name.isupper() else PREFIX + name.upper()
            raise InputError(f"{variable}: {fault['msg'].removeprefix('Value error, ')}") from None
