"""The fuzzer's targets work, and a seeded sample of mutations finds nothing."""

import random

import pytest

from snapshot_io import _kernels
from tests.fuzz.kernel_targets import RECORDS, VALUES, KernelTargets
from tests.fuzz.targets import Targets

pytestmark = pytest.mark.slow


def test_mutations_behind_right_checksums_raise_only_snapshot_errors(tmp_path):
    targets, generator, verdicts = Targets(tmp_path / "snapshots"), random.Random(0), []
    for seed in targets.seeds():
        for _ in range(8):
            data = bytearray(seed)
            data[generator.randrange(1, len(data))] = generator.choice([0, 1, 2, 127, 255])
            verdicts.append(targets.run(bytes(data)))
    # Some mutations get past every check, so they do reach the parsers.
    assert set(verdicts) == {True, False}


@pytest.mark.skipif(not hasattr(_kernels.compiled, "Gatherer"), reason="the extension is not in use")
def test_the_kernels_take_their_seeds_and_refuse_them_cut_short(tmp_path):
    targets = KernelTargets(tmp_path)
    seeds = targets.seeds()
    assert all(map(targets.run, seeds))
    assert not any(targets.run(seed[:-1]) for seed in seeds if seed[0] not in (VALUES, RECORDS))
