"""Running the code in the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_page(page, folder):
    """Its Python blocks as one script, and then its snapshot-io commands. Returns how many of both there were.

    A block that starts with a file name, as in `# name.py`, is a script of its own.
    """
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    scripts = [code for language, code in blocks if language == "python"]
    commands = [
        line
        for language, code in blocks
        if language == "sh"
        for line in code.splitlines()
        if re.match(r"(.*\| )?snapshot-io ", line)
    ]
    files = {"page.py": ""}
    for code in scripts:
        name = named[1] if (named := re.match(r"# (\w+\.py)\n", code)) else "page.py"
        files[name] = f"{files.get(name, '')}{code}\n"
    for name, code in files.items():
        (folder / name).write_text(code)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in [*(f"python {name}" for name in files), *commands]:
        result = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{page}: {command}\n{result.stdout[-2000:]}\n{result.stderr[-4000:]}"
    return len(scripts) + len(commands)
