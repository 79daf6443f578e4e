import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.optional import need


@pytest.fixture
def profile(path, format):
    def produce():
        for i in range(4):
            time.sleep(0.01)
            yield np.full(100_000, i)

    with sio.profile() as profile:
        compression = "zstd" if format == "columnar" else "gzip"
        for _ in sio.write(path, produce(), format=format, compression=compression).batches(1):
            time.sleep(0.01)
    return profile


def test_every_stage_is_seen_and_nothing_after_the_block(profile, path):
    assert all(stage.calls and stage.seconds > 0 for stage in profile.stages.values())
    assert list(profile.stages) == ["storage", "checksum", "codec", "encode", "decode", "user"]
    assert profile.stages["user"].calls == 5 + 4
    assert profile.stages["storage"].bytes >= sio.open(path).info.stored_bytes
    before = dict(profile.stages)
    list(sio.open(path))
    assert profile.stages == before


def test_the_chrome_trace(profile, tmp_path):
    profile.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == sum(stage.calls for stage in profile.stages.values())
    assert all(event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0 for event in events)


def test_tensorflows_profiler_loads_the_tfprof_export(profile, tmp_path):
    need("tensorflow")
    from tensorflow.core.profiler import tfprof_output_pb2
    from tensorflow.python.profiler import model_analyzer, option_builder
    from tensorflow.python.util import _pywrap_tfprof as tfprof

    profile.save_tfprof(tmp_path / "profile.pb")
    tfprof.ProfilerFromFile(str(tmp_path / "profile.pb").encode())
    try:
        builder = option_builder.ProfileOptionBuilder
        options = model_analyzer._build_options(builder(builder.time_and_memory(0, 0)).with_empty_output().build())
        root = tfprof_output_pb2.GraphNodeProto.FromString(tfprof.Profile(b"scope", options.SerializeToString()))
    finally:
        tfprof.DeleteProfiler()
    expected = {name: (round(stage.seconds * 1e6), stage.bytes) for name, stage in profile.stages.items()}
    assert {node.name: (node.exec_micros, node.requested_bytes) for node in root.children} == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_a_thread_records_can_read(path):
    snap = sio.write(path, range(10))
    with sio.profile() as profile, ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(profile._lock.acquire).result()
        child = multiprocessing.get_context("fork").Process(target=snap.to_numpy, daemon=True)
        child.start()
        other_thread.submit(profile._lock.release).result()
        child.join(60)
    assert child.exitcode == 0
