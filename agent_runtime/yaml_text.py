"""Parses YAML that a person wrote."""

from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys are text as typed, so a team can be called `no` or `2024`; and the last of two must not win silently."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def load_yaml(text: str) -> Any:
    """Parses YAML. Text that is copied from a web page has no-break spaces, which count as spaces."""
    try:
        return yaml.load(text.replace("\u00a0", " "), _Loader)
    except yaml.MarkedYAMLError as error:
        if r"character '\t'" in (error.problem or ""):
            error.problem = "YAML does not allow a tab here; use spaces"
        raise
