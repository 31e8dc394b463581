"""Prints one version for every package that any extra needs, as pip resolves them today."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Nothing is installed, so the two ONNX Runtime wheels can be resolved together.
    everything = f"{ROOT}[{','.join(project['optional-dependencies'])}]"
    resolve = ["install", "--dry-run", "--ignore-installed", "--quiet", "--report", "-", everything]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "pip", *resolve]))
    found = [item["metadata"] for item in report["install"]]
    versions = {canonicalize_name(item["name"]): item["version"] for item in found}
    del versions[project["name"]]
    print("# The versions that `make install`, CI and the image use. Written by `make pins`.")
    for name, version in sorted(versions.items()):
        print(f"{name}=={version}")


if __name__ == "__main__":
    main()
