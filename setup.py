"""Builds the extension by driving CMake, which holds the list of sources."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from torch.utils.cpp_extension import include_paths


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        source_directory = Path(__file__).resolve().parent
        # Not build_temp, which an editable install makes anew: a compiler cache would never hit.
        build_directory = source_directory / "build" / "cmake"
        configure = [
            f"-S{source_directory}",
            f"-B{build_directory}",
            "-GNinja",
            "--fresh",  # A cache would name the tools of pip's last, deleted, build environment.
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DTORCH_ROOT={Path(torch.__file__).parent}",
            # conda-forge's torch has its headers outside the package's directory.
            f"-DTORCH_INCLUDE_DIRS={';'.join(include_paths())}",
        ]
        subprocess.run(["cmake", *configure], check=True)
        # Lets ccache, if it is the compiler launcher, share results between copies of the source.
        environment = os.environ | {"CCACHE_BASEDIR": str(source_directory)}
        subprocess.run(["cmake", "--build", build_directory], check=True, env=environment)


setup(ext_modules=[Extension("torch_mmaops._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
