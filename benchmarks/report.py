"""Runs the benchmarks, and rewrites `docs/results.md` and its plots. Takes about an hour."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import plots
import tables

import torch_im2col

HERE = Path(__file__).resolve().parent
DATA, DOCS = HERE.parent / "build" / "benchmarks", HERE.parent / "docs"

# Draw with a new seed after tuning, so that the layers stay ones that nothing was tuned to.
SEED = 83
RANDOM = "--layers random.jsonl --threads 1"
SMALL = " --family depthwise thin short tiny"
AVX2 = {
    "TORCH_IM2COL_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
COMMANDS = {
    "layers": "layers.py --batch 1 --seconds 0.03",
    "random": f"layers.py {RANDOM} --batch 1 --seconds 0.02",
    "random_batch": f"layers.py {RANDOM} --batch 8 --seconds 0.01 --peers onednn",
    "random_relu": f"layers.py {RANDOM} --batch 1 --seconds 0.02 --relu --family pointwise strided",
    "avx2": "layers.py --batch 1 --seconds 0.015 --peers onednn",
    "bfloat16": "layers.py --batch 1 --threads 1 --seconds 0.02 --dtype bfloat16 --every 6",
    "float16": "layers.py --batch 1 --threads 1 --seconds 0.02 --dtype float16 --every 4" + SMALL,
    "float64": "layers.py --batch 1 --threads 1 --seconds 0.02 --dtype float64 --every 9",
    "whisper": "whisper.py",
    "interfaces": f"interfaces.py {RANDOM} --batch 1 --seconds 0.02 --every 5",
    "planner": f"planner.py {RANDOM} --batch 1 --seconds 0.015 --every 2 "
    "--family dense1d dense2d strided transposed thin short",
    "models": "models.py --seconds 0.6",
    "training": "training.py --every 3 --seconds 0.04 --max-multiplications 4e9",
    "random_training": "training.py --layers random.jsonl --every 4 --seconds 0.02 "
    "--max-multiplications 2e9",
    "int8": "int8_layers.py --batch 1 --seconds 0.03",
    "int7": "int8_layers.py --batch 1 --threads 1 --seconds 0.03 --weights 7-bit",
    "int8_normal": "int8_layers.py --batch 1 --threads 1 --seconds 0.03 --weights normal",
    "random_int8": f"int8_layers.py {RANDOM} --batch 1 --seconds 0.02",
}
if not torch_im2col.cpu_capability().startswith("avx512"):
    del COMMANDS["avx2"]  # there is nothing to cap
    COMMANDS["bfloat16"] += SMALL  # aten takes seconds on each of the others


def run(name):
    script, *arguments = COMMANDS[name].split()
    command = [sys.executable, HERE / script, *arguments, "--json", f"{name}.json"]
    subprocess.run(command, check=True, cwd=DATA, env=os.environ | (AVX2 if name == "avx2" else {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="*",
        choices=COMMANDS,
        default=COMMANDS,
        help="keep the others' last results",
    )
    args = parser.parse_args()
    DATA.mkdir(parents=True, exist_ok=True)
    draw = [sys.executable, HERE / "random_layers.py", f"--seed={SEED}"]
    (DATA / "random.jsonl").write_bytes(subprocess.check_output(draw))
    for name in args.only:
        run(name)
    data = {name: json.loads((DATA / f"{name}.json").read_text()) for name in COMMANDS}
    plots.families(data["layers"], DOCS / "families.png")
    plots.whisper(data["whisper"], DOCS / "whisper.png")
    (DOCS / "results.md").write_text(tables.page(data, COMMANDS))


if __name__ == "__main__":
    main()
