import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("| NVIDIA-SMI 570.86   Driver Version: 570.86   CUDA Version: 12.8 |", ".[cuda12]"),
        ("| NVIDIA-SMI 610.43   KMD Version: 610.43   CUDA UMD Version: 13.3 |", ".[cuda13]"),
        ("No devices were found", "."),
    ],
)
def test_demo_installs_the_extra_for_the_drivers_cuda_version(tmp_path, header, expected):
    for name in ("dev", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    bin_directory = tmp_path / ".venv" / "bin"
    bin_directory.mkdir(parents=True)
    scripts = {"nvidia-smi": f"echo '{header}'", "pip": 'echo "$@"', "python": "", "tallyboost": ""}
    for name, body in scripts.items():
        write_script(bin_directory / name, body)
    environment = os.environ | {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output([tmp_path / "dev", "demo"], env=environment, text=True)
    assert output.split()[-1] == expected
