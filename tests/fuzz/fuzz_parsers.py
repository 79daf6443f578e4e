"""Coverage-guided fuzzing of our parsers, with checksums repaired so that mutations reach them.

From the root of the checkout, with atheris installed:

    python -m tests.fuzz.fuzz_parsers WORK_FOLDER -max_total_time=300

An input's first byte picks a target. Any exception but a read's SnapshotError is a finding, and gets a test.
"""

import atheris

from tests.fuzz.running import fuzz

with atheris.instrument_imports(include=["snapshot_io"], exclude=["snapshot_io._proto"]):
    from tests.fuzz.targets import Targets


if __name__ == "__main__":
    fuzz(Targets)
