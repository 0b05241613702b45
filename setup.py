"""Builds the extension. The kernels are compiled once for each instruction set."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

CSRC = Path("csrc")
TARGETS_DIR = CSRC / "kernels" / "targets"

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
NEON_DOT = ["-march=armv8.2-a+dotprod"]
X86_TARGETS = {
    "avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512": AVX512,
    "avx512_float64": AVX512,
    "avx2_vnni": [*AVX2, "-mavxvnni"],
    "avx2": AVX2,
    "avx2_float64": AVX2,
}
# gcc's first scheduling pass makes the register tile spill. macOS ("arm64") has clang.
TARGETS = {"portable": [], "portable_float64": []} | {
    "x86_64": X86_TARGETS,
    "aarch64": {"neon": ["-fno-schedule-insns"], "neon_dot": [*NEON_DOT, "-fno-schedule-insns"]},
    "arm64": {"neon": [], "neon_dot": NEON_DOT},
}.get(platform.machine(), {})

FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-DTORCH_TARGET_VERSION=0x020a000000000000",  # the stable ABI of torch 2.10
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
                directory = str(Path(output_dir, name))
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
