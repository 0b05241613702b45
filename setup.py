"""Builds the extension. The kernels are compiled once for each instruction set."""

import os
import platform
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

CSRC = Path("csrc")
TARGETS_DIR = CSRC / "kernels" / "targets"
# Not pip's temporary folder: ninja then rebuilds only what changed, and the checks can link these.
OBJECTS_DIR = Path("build", "extension")

_flags = runpy.run_path(str(CSRC / "flags.py"))
TARGETS = _flags["targets"](
    platform.machine(), gcc=sys.platform == "linux" and "clang" not in os.environ.get("CXX", "")
)
FLAGS = [
    *_flags["COMMON"],
    _flags["STABLE_ABI"],
    *(f"-isystem{path}" for path in include_paths()),  # so that their warnings are not ours
]


class BuildPerTarget(BuildExtension):
    """Gives each instruction set's file its own flags, in a ninja build of its own."""

    def build_extension(self, ext):
        compile_sources = self.compiler.compile

        def compile_by_target(sources, output_dir, extra_postargs, **options):
            targets = {name: [str(TARGETS_DIR / f"{name}.cpp")] for name in TARGETS}
            common = [source for source in sources if [source] not in targets.values()]

            def compile_group(name, group):
                flags = extra_postargs + TARGETS.get(name, [])
                directory = str(OBJECTS_DIR / name)
                return compile_sources(group, directory, extra_postargs=flags, **options)

            groups = {"common": common} | targets
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                built = pool.map(compile_group, groups, groups.values())
                return [obj for objects in built for obj in objects]

        self.compiler.compile = compile_by_target
        super().build_extension(ext)


setup(
    ext_modules=[
        CppExtension(
            "torch_im2col._C",
            sources=[str(path) for path in sorted(CSRC.glob("*/*.cpp"))]
            + [str(TARGETS_DIR / f"{name}.cpp") for name in TARGETS],
            depends=[str(path) for path in sorted(CSRC.rglob("*.h"))],
            include_dirs=[str(CSRC.resolve())],
            extra_compile_args=FLAGS,
        )
    ],
    cmdclass={"build_ext": BuildPerTarget},
)
