"""Prints pip constraints that hold each dependency in setup.cfg to its declared minimum."""

import configparser
import re
from pathlib import Path

#: Users do not install these extras, so their tools need no minimum.
MAINTAINERS_EXTRAS = ("test", "dev")


def users_requirements(setup_cfg: Path) -> list[str]:
    config = configparser.ConfigParser()
    config.read(setup_cfg)
    lines = config["options"]["install_requires"].splitlines()
    for extra, requirements in config["options.extras_require"].items():
        if extra not in MAINTAINERS_EXTRAS:
            lines += requirements.splitlines()
    return [line for line in lines if line]


def oldest_versions(requirements: list[str]) -> dict[str, str]:
    """Raises ``ValueError`` if a dependency has no minimum on any of its lines."""
    names, versions = set(), {}
    for requirement in requirements:
        specifier = requirement.partition(";")[0]
        name = re.split(r"[^\w.-]", specifier)[0]
        names.add(name)
        if minimum := re.search(r">= *([\w.]+)", specifier):
            versions[name] = minimum[1]
    if unbounded := names - versions.keys():
        raise ValueError(f"setup.cfg declares no minimum version of {', '.join(sorted(unbounded))}")
    return versions


if __name__ == "__main__":
    setup_cfg = Path(__file__).resolve().parents[1] / "setup.cfg"
    for name, version in oldest_versions(users_requirements(setup_cfg)).items():
        print(f"{name}=={version}")
