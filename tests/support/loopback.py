"""Run a command in a new network namespace that has only loopback: python -m tests.support.loopback COMMAND..."""

import fcntl
import os
import socket
import struct
import sys

_SET_INTERFACE_FLAGS = 0x8914
_UP_LOOPBACK_RUNNING = 0x49


def has_only_loopback():
    lines = open("/proc/self/net/route").read().splitlines()[1:]  # noqa: SIM115
    return os.environ.get("ONLY_LOOPBACK") == "1" and all(line.startswith("lo\t") for line in lines)


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, __file__, "--inside", *sys.argv[1:]])
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))
    os.execvpe(sys.argv[2], sys.argv[2:], os.environ | {"ONLY_LOOPBACK": "1"})
