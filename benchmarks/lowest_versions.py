"""Print pip constraints that hold each dependency at its floor in pyproject.toml."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"]:
        print(re.sub(r">=([^,]+).*", r"==\1", requirement))
