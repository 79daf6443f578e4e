"""Stands in for `os` under the local storage: it fails one call, and knows what a power cut would have left."""

import errno
import os
from pathlib import Path

_CHANGES = ("write", "fsync", "replace", "mkdir", "unlink", "rmdir", "open")


class FlakyDisk:
    def __init__(self, root, fail_at=None, after_each_call=lambda disk: None):
        self.root = root
        self.calls = 0
        self._fail_at = fail_at
        self._after_each_call = after_each_call
        self._inodes = {}  # Our own, since the system's are used again.
        self._files, self._folders = {}, {}
        for path in [root, *root.rglob("*")]:
            self._sync(path)

    def _inode(self, path):
        return self._inodes.setdefault(path, object())

    def _path_of(self, descriptor):
        status = os.fstat(descriptor)
        return next(path for path in [self.root, *self.root.rglob("*")] if os.path.samestat(status, path.stat()))

    def _entries(self, folder):
        return {child.name: (self._inode(child), child.is_dir()) for child in folder.iterdir()}

    def _sync(self, path):
        if path.is_dir():
            self._folders[self._inode(path)] = self._entries(path)
        else:
            self._files[self._inode(path)] = path.read_bytes()

    def __getattr__(self, name):
        real = getattr(os, name)
        if name not in _CHANGES:
            return real

        def call(*arguments):
            if name == "open" and not arguments[1] & os.O_WRONLY:
                return real(*arguments)
            self.calls += 1
            if self.calls == self._fail_at:
                raise OSError(errno.ENOSPC, "No space left on device")
            result = real(*arguments)
            if name == "fsync":
                self._sync(self._path_of(arguments[0]))
            elif name == "replace":
                self._inodes[Path(arguments[1])] = self._inodes.pop(Path(arguments[0]), object())
            elif name in ("unlink", "rmdir"):
                self._inodes.pop(Path(arguments[0]), None)
            self._after_each_call(self)
            return result

        return call

    def survivors(self, eager):
        """The files after a power cut: no unsynced bytes, and unsynced names only in `eager` folders."""

        def walk(inode, path):
            entries = self._folders.get(inode, {})
            if path.is_dir() and eager(path):
                entries = self._entries(path)
            for name, (child, is_folder) in entries.items():
                if is_folder:
                    yield from walk(child, path / name)
                else:
                    yield str((path / name).relative_to(self.root)), self._files.get(child, b"")

        return dict(walk(self._inode(self.root), self.root))
