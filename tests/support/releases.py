"""Earlier releases' commands, from this repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest

COMMITS = {"0.1.0": "54d68ff", "0.2.0": "4a6e764"}


def unpack(version, folder):
    """Returns the path of its command."""
    script = folder / "run"
    if script.exists():
        return script
    archive = subprocess.run(
        ["git", "archive", COMMITS[version], "gateway", "policies"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {COMMITS[version]}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    script.write_text(
        f"#!{sys.executable}\nimport policies\nfrom gateway.cli import main\n"
        f"assert policies.__file__.startswith({str(folder)!r})\n"
        "if __name__ == '__main__': main()\n"
    )
    script.chmod(0o755)
    return script
