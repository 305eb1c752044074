"""Prints the project's dependencies and those of the named extras, so that images cache them apart from the code."""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in sys.argv[1:])
    print(
        "\n".join(
            line for group in (project["dependencies"], *extras) for line in group if not line.startswith("fusewright")
        )
    )
