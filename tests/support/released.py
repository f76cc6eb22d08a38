"""The last release, from the repository's history."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
COMMIT = "bf55d88"


def unpack(directory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout has no commit {COMMIT}")
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "--extract", "--directory", directory], input=archive.stdout, check=True)
    return directory
