"""Builds the optional extension. Where that fails, the package installs without it."""

import os
from glob import glob

import numpy
from setuptools import Extension, setup

SOURCES = "snapshot_io/_kernels/c"
# A fused multiply-add would round differently from numpy, and so from the Python twins.
FLAGS = ["/O2", "/fp:precise"] if os.name == "nt" else ["-O3", "-ffp-contract=off", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "snapshot_io._kernels._compiled",
            sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            include_dirs=[numpy.get_include()],
            extra_compile_args=FLAGS,
            optional=True,
        )
    ]
)
