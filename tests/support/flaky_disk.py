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
        self._pinned = []  # Open handles keep inode numbers from being used again.
        self._files, self._folders = {}, {}
        for path in [root, *root.rglob("*")]:
            self._sync(path)

    def close(self, descriptor=None):
        for each in self._pinned if descriptor is None else [descriptor]:
            os.close(each)

    def _inode(self, path):
        self._pinned.append(os.open(path, os.O_RDONLY))
        return os.fstat(self._pinned[-1]).st_ino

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
                self._sync(Path(os.readlink(f"/proc/self/fd/{arguments[0]}")))
            self._after_each_call(self)
            return result

        return call

    def survivors(self, eager):
        """The files after a power cut: no unsynced bytes, and unsynced names only in `eager` folders."""

        def walk(inode, path):
            entries = self._folders.get(inode, {})
            if path.is_dir() and eager(path):
                entries = {child.name: (child.stat().st_ino, child.is_dir()) for child in path.iterdir()}
            for name, (child, is_folder) in entries.items():
                if is_folder:
                    yield from walk(child, path / name)
                else:
                    yield str((path / name).relative_to(self.root)), self._files.get(child, b"")

        return dict(walk(self.root.stat().st_ino, self.root))
