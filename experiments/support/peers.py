"""The peers' own environments, installed from PyPI when first needed, and how a timing is run in one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from support.common import run_measured

REQUIREMENTS = {
    "lightfm": ["lightfm-next"],
    "torch": ["torch==2.13.0", "numpy"],
    "recbole": ["torch==2.13.0", "recbole==1.2.1", "setuptools<81", "numpy<2", "pandas<3"],
}


def python_of(peer: str, folder: Path) -> Path:
    environment = folder / peer
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *REQUIREMENTS[peer]], check=True)
        (environment / "installed").touch()
    return environment / "bin/python"


def run_peer(peer: str, python: str | Path, **request: Any) -> tuple[list[float], float]:
    """The numbers that the peer printed, and its peak resident gigabytes."""
    script = Path(__file__).with_name(f"{peer}_peer.py")
    environment = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "PYTHONWARNINGS": "ignore"}
    output, _, peak = run_measured([python, script, json.dumps(request)], env=environment)
    return [float(line) for line in output.splitlines()], peak
