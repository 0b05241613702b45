"""Builds `check.cpp` in several ways, with warnings as errors, and runs it natively and emulated.

Also runs clang-tidy. Needs Linux, the built extension, and the Debian packages of `.ci/run`.
"""

import os
import platform
import re
import runpy
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from torch.utils.cpp_extension import include_paths

from torch_im2col import cpu_capability
from torch_im2col._extension import _C

ROOT = Path(__file__).resolve().parents[2]
HOST = platform.machine()
FOLDER = ROOT / "build" / "kernels"
FLAGS = runpy.run_path(str(ROOT / "csrc" / "flags.py"))
COMMON = [*FLAGS["COMMON"], "-Werror", f"-I{ROOT}/csrc"]
# The best instruction set of this CPU, and its lesser variants.
NATIVE = tuple(
    isa for isa in _C.supported_instruction_sets() if isa.startswith(cpu_capability().split("_")[0])
)
if "avx2" in NATIVE:
    NATIVE += ("avx2_small_weights",)
SOURCES = [*ROOT.glob("csrc/plan/*.cpp"), *ROOT.glob("csrc/engine/*.cpp")]

SANITIZERS = [
    "-O1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    # With these checks, or with inline ones, the unrolled kernels take many minutes to compile.
    "-fno-sanitize=null,vptr,object-size,nonnull-attribute",
    "-fno-sanitize-address-use-after-scope",
    "--param=asan-instrumentation-with-call-threshold=0",
]


@dataclass
class Build:
    compiler: str
    machine: str = HOST
    flags: list = field(default_factory=list)
    # For each emulated CPU, the instruction set that it must pick.
    emulated: dict = field(default_factory=dict)
    # On its own kind of machine it links the extension's objects, and compiles only these targets.
    own_targets: tuple = ()

    def compiles(self, file):
        is_target = file.parent.name == "targets"
        return not is_target or self.machine != HOST or file.stem in self.own_targets


BUILDS = {
    "x86_64": Build(
        "x86_64-linux-gnu-g++", "x86_64", ["-static"], {"Nehalem": "portable", "Haswell": "avx2"}
    ),
    "clang": Build("clang++-19", own_targets=NATIVE),
    "sanitized": Build("g++", flags=SANITIZERS, own_targets=(*NATIVE, "portable_float64")),
    "aarch64": Build(
        "aarch64-linux-gnu-g++",
        "aarch64",
        ["-static"],
        {"cortex-a53": "neon", "neoverse-n1": "neon_dot"},
    ),
}


def output_of(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def target_files(build):
    targets = FLAGS["targets"](build.machine, gcc="clang" not in build.compiler)
    return {ROOT / f"csrc/kernels/targets/{name}.cpp": flags for name, flags in targets.items()}


def object_file(name, file):
    if BUILDS[name].compiles(file):
        return FOLDER / name / f"{file.stem}.o"
    return ROOT / "build" / "extension" / file.stem / file.relative_to(ROOT).with_suffix(".o")


def program_steps(name, build):
    files = target_files(build) | dict.fromkeys([*SOURCES, ROOT / "tests/kernels/check.cpp"], ())
    compiler = " ".join([build.compiler, *COMMON, *build.flags])
    for file, flags in files.items():
        if build.compiles(file):
            yield f"build {object_file(name, file)}: compile {file}"
            yield f" compiler = {compiler} {' '.join(flags)}"
    yield f"build {name}/check: link {' '.join(str(object_file(name, f)) for f in files)}"
    yield f" compiler = {compiler}"
    yield f"build {name}: phony {name}/check"


def tidy_steps():
    """These targets reach all the kernels. No step writes its output, so they always run."""
    targets = target_files(BUILDS["clang"])
    files = {
        file: flags
        for file, flags in targets.items()
        if file.stem in ("avx2", "avx512_bf16", "neon")
    }
    includes = [f"-isystem{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    files |= dict.fromkeys(
        [*SOURCES, *ROOT.glob("csrc/ops/*.cpp")], (*includes, FLAGS["STABLE_ABI"])
    )
    for file, flags in files.items():
        yield f"build {file.stem}.tidy: tidy {file}\n flags = {' '.join([*COMMON, *flags])}"
    yield f"build tidy: phony {' '.join(f'{file.stem}.tidy' for file in files)}"


def make(goals):
    lines = [
        "rule compile\n command = $compiler -MMD -MF $out.d -c $in -o $out\n depfile = $out.d",
        "rule link\n command = $compiler $in -o $out",
        "rule tidy\n command = clang-tidy-19 --quiet $in -- $flags",
        *(step for name, build in BUILDS.items() for step in program_steps(name, build)),
        *tidy_steps(),
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "build.ninja").write_text("\n".join(lines) + "\n")
    output_of("ninja", "-C", FOLDER, f"-j{os.cpu_count()}", "-k0", *goals)


def require_no_shared_functions(objects):
    """Or the linker could hand one instruction set's copy of a function to a CPU that lacks it."""
    symbols = output_of("nm", "--demangle", "--extern-only", "--defined-only", *objects)
    if shared := re.findall(r"^[0-9a-f]+ [TW] (.*)", symbols, re.M):
        sys.exit(f"an instruction set's object exports functions: {shared}")


def run_program(name, build):
    program = FOLDER / name / "check"
    if build.flags is not SANITIZERS:  # it is never installed, and inlines less
        require_no_shared_functions(object_file(name, file) for file in target_files(build))
    for isa in output_of(program).split() if build.machine == HOST else ():
        print(name, output_of(program, "600", TORCH_IM2COL_ISA=isa), end="", flush=True)
    for cpu, isa in build.emulated.items():
        printed = output_of(
            f"qemu-{build.machine}", "-cpu", cpu, program, "200", TORCH_IM2COL_ISA=""
        )
        print(name, cpu, printed, end="", flush=True)
        if not printed.startswith(f"{isa}:"):
            sys.exit(f"{cpu} should have picked {isa}")


def main():
    goals = sys.argv[1:] or [*BUILDS, "tidy"]
    make(goals)
    for name in goals:
        if name in BUILDS:
            run_program(name, BUILDS[name])


if __name__ == "__main__":
    main()
