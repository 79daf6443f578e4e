"""Running atheris on some targets, with the command line of either fuzzer."""

import sys
from pathlib import Path

import atheris


def fuzz(make_targets):
    work = Path(sys.argv[1])
    targets = make_targets(work / "snapshots")
    (work / "corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(targets.seeds()):
        (work / "corpus" / f"seed-{number}").write_bytes(seed)
    options = [f"-artifact_prefix={work}/", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]
    atheris.Setup([sys.argv[0], str(work / "corpus"), *options, *sys.argv[2:]], targets.run)
    atheris.Fuzz()
