"""Print the lowest version that pyproject.toml allows of each light dependency, for pip."""

import tomllib
from pathlib import Path

TOO_LARGE = ("torch", "torchvision")


def main() -> None:
    """Print one NAME==VERSION for each package of the base install and of the export extra."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    extra = project["project"]["optional-dependencies"]["export"]
    for requirement in *project["project"]["dependencies"], *extra:
        name, version = requirement.partition(";")[0].split(">=")
        if name not in TOO_LARGE:
            print(f"{name}=={version}")


if __name__ == "__main__":
    main()
