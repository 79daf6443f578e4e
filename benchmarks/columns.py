"""Other kinds of column beside Arrow, which show whether the encodings suit more than the workloads."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from benchmarks import contenders as c
from benchmarks.data import Workload
from benchmarks.method import Session, size_of
from benchmarks.suites import OURS


def _columns(scale: float) -> Iterator[tuple[str, np.ndarray]]:
    random = np.random.default_rng(0)
    scalars, vectors = round(500_000 * scale), round(8_000 * scale)
    yield "hashed ids", random.integers(2**64, size=scalars, dtype=np.uint64)
    gaps = random.exponential(50_000, scalars).astype(np.int64)
    yield "timestamps", np.datetime64("2024-01-01", "us") + gaps.cumsum()
    prices = (100 * np.exp(random.normal(0, 0.001, scalars).cumsum())).round(2)
    yield "prices with gaps", np.where(random.random(scalars) < 0.05, np.nan, prices)
    counts = random.geometric(0.3, (vectors, 512)) * (random.random((vectors, 512)) < 0.05)
    yield "sparse counts", counts.astype(np.int32)
    seconds = np.arange(1024) / 16_000
    tones = sum(np.sin(2 * np.pi * random.uniform(100, 1000, (vectors, 1)) * seconds) for _ in range(3))
    yield "int16 audio", (3000 * tones + random.normal(0, 30, tones.shape)).astype(np.int16)
    yield "bfloat16", random.standard_normal((vectors, 1024), np.float32).astype(ml_dtypes.bfloat16)
    yield "ReLU floats", np.maximum(random.standard_normal((vectors, 512), np.float32), 0)
    yield "masks", np.arange(2048) < random.integers(2049, size=(vectors, 1))


def columns(session: Session) -> None:
    for name, values in _columns(session.scale):
        workload = Workload(name, [{"value": value} for value in values])
        field = [c.Ours(OURS, workload), c.Arrow("Arrow", workload)]
        for each in field:
            each.write(session.path(each.name))
        sizes = {each.name: size_of(session.path(each.name)) for each in field}
        session.record("column size in bytes", name, sizes | {"raw": values.nbytes})
        readers = {each.name: (each, session.path(each.name)) for each in field}
        session.race_scans("column scan", readers, workload.per_mebibyte)
        session.clear()
