import sys

import pytest

import snapshot_io as sio


def lines_run_to_resume(path, shards):
    writer = sio.Writer(path, mode="resume", block_bytes=1, shard_bytes=1, threads=1, compression="none")
    writer.write_batch(list(range(shards)))
    writer.checkpoint()
    writer.abort()
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        resumed = sio.Writer(path, mode="resume", threads=1)
    finally:
        sys.settrace(None)
    assert resumed.num_elements == shards
    resumed.abort()
    return lines


@pytest.mark.slow
def test_the_work_of_starting_a_resume_is_linear_in_the_shards(tmp_path):
    assert lines_run_to_resume(tmp_path / "a", 240) < 4.2 * lines_run_to_resume(tmp_path / "b", 60)
