"""A state that commit b34acd6 saved leads to the batches that it led to there, whatever the ranks and workers."""

import pytest

import snapshot_io as sio
from tests.released.observe import TRAININGS, VIEWS, recorded, train
from tests.support.optional import need

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital", "ignore:.*fork")


@pytest.mark.parametrize("name", TRAININGS)
def test_each_stretch_goes_on_from_the_recorded_state(released, name):
    need("torchdata")
    snapshot, view, options, layouts = TRAININGS[name]
    snap = VIEWS[view](sio.open(released / snapshot))
    workers_before = None
    for layout, stretch in zip(layouts, recorded("trainings")[name], strict=True):
        ranks, workers = layout[:2]
        # The loader itself takes only the state of a loader with as many workers.
        for through_loader in {False, workers == workers_before}:
            results = [train(snap, options, layout, r, stretch["state before"], through_loader) for r in range(ranks)]
            assert [batches for batches, _ in results] == stretch["batches"]
        workers_before = workers
