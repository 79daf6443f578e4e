"""Run the quick start or the tests of a checkout, with nothing set up beforehand.

    python3 run.py quickstart
    python3 run.py test [pytest's arguments]

The first call makes a virtual environment in .venv, or where SNAPSHOT_IO_VENV says, and installs the package there.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
COMMANDS = {"quickstart": ["examples/quickstart.py"], "test": ["-m", "pytest"]}


def prepared_python() -> Path:
    folder = Path(os.environ.get("SNAPSHOT_IO_VENV") or ROOT / ".venv").absolute()
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # It is installed again when the dependencies or the extension's sources change, or the checkout moves.
    inputs = [ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(ROOT.glob("snapshot_io/_kernels/c/*.[ch]"))]
    wanted = hashlib.sha256(b"".join(os.fsencode(file) + file.read_bytes() for file in inputs)).hexdigest()
    stamp = folder / "snapshot-io-installed"
    if not python.exists() or not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing snapshot_io and its test dependencies in {folder}", file=sys.stderr, flush=True)
        if not python.exists() or subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
            venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--editable", ".[test]"], cwd=ROOT, check=True)
        stamp.write_text(wanted)
    return python


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        python = prepared_python()
    except (subprocess.CalledProcessError, OSError) as error:
        advice = "It needs Python 3.10 or later with its venv module, and access to a package index."
        print(f"The set-up failed: {error}\n{advice}", file=sys.stderr)
        return 1
    return subprocess.run([python, *COMMANDS[sys.argv[1]], *sys.argv[2:]], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
