"""Coverage-guided fuzzing of our parsers, with checksums repaired so that mutations reach them.

From the root of the checkout, with atheris installed:

    python -m tests.fuzz.fuzz_parsers WORK_FOLDER -max_total_time=300

An input's first byte picks a target. Any exception but a read's SnapshotError is a finding, and gets a test.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["snapshot_io"], exclude=["snapshot_io._proto"]):
    from tests.fuzz.targets import Targets


def main():
    work = Path(sys.argv[1])
    targets = Targets(work / "snapshots")
    (work / "corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(targets.seeds()):
        (work / "corpus" / f"seed-{number}").write_bytes(seed)
    options = [f"-artifact_prefix={work}/", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]
    atheris.Setup([sys.argv[0], str(work / "corpus"), *options, *sys.argv[2:]], targets.run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
