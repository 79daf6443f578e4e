"""Child processes to kill."""

import subprocess
import sys


def start(script, path):
    """Run a script in which `path` is set, and wait for its first line of output."""
    prelude = f"import snapshot_io as sio, os, sys, time\nfrom tests.support.elements import *\npath = {str(path)!r}\n"
    child = subprocess.Popen([sys.executable, "-c", prelude + script], stdout=subprocess.PIPE, text=True)
    line = child.stdout.readline()
    assert line, "the child ended early"
    return child, line


def kill(child):
    child.kill()
    child.communicate()
