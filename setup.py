"""Builds the optional extension. Where that fails, the package installs without it."""

import os
from glob import glob
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = "snapshot_io/_kernels/c"
# A fused multiply-add would round differently from numpy, and so from the Python twins.
FLAGS = ["/O2", "/fp:precise", "/std:c11"] if os.name == "nt" else ["-O3", "-ffp-contract=off", "-fvisibility=hidden"]


class BuildAfresh(build_ext):
    """If the compiler fails, an extension of older sources must not be left to run with the new Python code."""

    def run(self) -> None:
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            Path(self.build_lib, self.get_ext_filename(extension.name)).unlink(missing_ok=True)
        super().run()


setup(
    cmdclass={"build_ext": BuildAfresh},
    ext_modules=[
        Extension(
            "snapshot_io._kernels._compiled",
            sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            include_dirs=[numpy.get_include()],
            extra_compile_args=FLAGS,
            optional=True,
        )
    ],
)
