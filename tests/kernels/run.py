"""Builds `check.cpp` for x86 and Arm, with warnings as errors, and runs it natively and emulated.

Needs x86-64 Linux, ninja, and Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import os
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FLAGS = runpy.run_path(str(ROOT / "csrc" / "flags.py"))
SOURCES = [
    *ROOT.glob("csrc/plan/*.cpp"),
    *ROOT.glob("csrc/engine/*.cpp"),
    ROOT / "tests/kernels/check.cpp",
]


@dataclass
class Build:
    compiler: str
    machine: str = "x86_64"
    flags: list = field(default_factory=list)
    # For each emulated CPU, the instruction set that it must pick.
    emulated: dict = field(default_factory=dict)


BUILDS = {
    "x86": Build("g++", emulated={"Nehalem": "portable", "Haswell": "avx2"}),
    "arm": Build(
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


def compile_program(folder, build):
    targets = FLAGS["targets"](build.machine, gcc=True)
    files = dict.fromkeys(SOURCES, ())
    files |= {ROOT / f"csrc/kernels/targets/{name}.cpp": flags for name, flags in targets.items()}
    command = " ".join(
        [build.compiler, *FLAGS["COMMON"], "-Werror", f"-I{ROOT}/csrc", *build.flags]
    )

    lines = [
        f"rule compile\n command = {command} $flags -MMD -MF $out.d -c $in -o $out",
        " depfile = $out.d",
        f"rule link\n command = {command}  $in -o $out",
        *(
            f"build {file.stem}.o: compile {file}\n flags = {' '.join(flags)}"
            for file, flags in files.items()
        ),
        f"build check: link {' '.join(f'{file.stem}.o' for file in files)}",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    output_of("ninja", "-C", folder, f"-j{os.cpu_count()}")
    return [folder / f"{name}.o" for name in targets]


def require_no_shared_functions(objects):
    """Or the linker could hand one instruction set's copy of a function to a CPU that lacks it."""
    symbols = output_of("nm", "--demangle", "--extern-only", "--defined-only", *objects)
    if shared := re.findall(r"^[0-9a-f]+ [TW] (.*)", symbols, re.M):
        sys.exit(f"an instruction set's object exports functions: {shared}")


def main():
    for name in sys.argv[1:] or BUILDS:
        build, folder = BUILDS[name], ROOT / "build" / "kernels" / name
        objects, program = compile_program(folder, build), folder / "check"
        require_no_shared_functions(objects)
        for isa in output_of(program).split() if build.machine == "x86_64" else ():
            print(name, output_of(program, "600", TORCH_IM2COL_ISA=isa), end="", flush=True)
        for cpu, isa in build.emulated.items():
            printed = output_of(
                f"qemu-{build.machine}", "-cpu", cpu, program, "200", TORCH_IM2COL_ISA=""
            )
            print(name, cpu, printed, end="", flush=True)
            if not printed.startswith(f"{isa}:"):
                sys.exit(f"{cpu} should have picked {isa}")


if __name__ == "__main__":
    main()
