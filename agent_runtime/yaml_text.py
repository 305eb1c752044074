"""YAML as people type it."""

import contextlib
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
    """YAML forbids tabs, but editors write them. A wrong guess at their width misplaces a key, which is an error."""
    text = text.replace("\u00a0", " ")
    for width in (2, 4, 8) if "\t" in text else ():
        with contextlib.suppress(yaml.YAMLError):
            return yaml.load(text.expandtabs(width), _Loader)
    return yaml.load(text, _Loader)
