"""Compiler flags: those for every file, and those for each file in `kernels/targets`."""

COMMON = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-Wno-unused-function",  # the kernels' headers have internal linkage, and a target uses some
]

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # that of torch 2.10

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {
    "avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512": AVX512,
    "avx512_float64": AVX512,
    "avx2_vnni": [*AVX2, "-mavxvnni"],
    "avx2": AVX2,
    "avx2_small_weights": AVX2,
    "avx2_float64": AVX2,
}
ARM = {"neon": [], "neon_dot": ["-march=armv8.2-a+dotprod"]}


def targets(machine: str, gcc: bool) -> dict[str, list[str]]:
    arm = machine in ("aarch64", "arm64")
    chosen = {
        **(ARM if arm else X86 if machine == "x86_64" else {}),
        "portable": [],
        "portable_float64": [],
    }
    # On Arm, gcc's first scheduling pass makes the register tile spill.
    return {name: flags + ["-fno-schedule-insns"] * (arm and gcc) for name, flags in chosen.items()}
