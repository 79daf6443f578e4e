import contextlib
import os
import sys

import pytest


def symlink(target, link):
    """Windows makes links only for some users, and Wine reports success without making one."""
    with contextlib.suppress(OSError):
        os.symlink(target, link, target_is_directory=os.path.isdir(target))
    if sys.platform == "win32" and not os.path.islink(link):
        pytest.skip("symbolic links can't be made here")
    assert os.path.islink(link)
