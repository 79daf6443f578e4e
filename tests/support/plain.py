"""Values in Python's own types, to compare what was read with what another library says that it holds."""

import datetime

import numpy as np

import snapshot_io as sio


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list | np.ndarray | sio.Ragged):
        return list(map(plain, value))
    if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value):
        return "NaT"
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return value.item() if isinstance(value, np.generic) else value
