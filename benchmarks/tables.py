"""The page of results, from what the benchmarks wrote."""

from statistics import geometric_mean

from tabulate import tabulate

OURS = "live", "frozen"


def grouped(results, *keys):
    groups = {}
    for result in results:
        groups.setdefault(tuple(result[key] for key in keys), []).append(result)
    return groups


def table(headers, rows):
    return tabulate(rows, headers, "github", disable_numparse=True)


def summary(results, column):
    ratios = [result["speed_ups"][column] for result in results]
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f})"


def by_family(run):
    """A row for each family, and a column for each ratio and each setting that varies."""
    results = run["results"]
    keys = [key for key in ("batch", "threads") if len(grouped(results, key)) > 1]
    settings = sorted(grouped(results, *keys))
    columns = [(i, setting) for i in range(len(run["columns"])) for setting in settings]
    headers = [
        ", ".join([run["columns"][i], *(f"{k} {v}" for k, v in zip(keys, setting, strict=True))])
        for i, setting in columns
    ]
    rows = []
    for (family,), members in [*sorted(grouped(results, "family").items()), (("All",), results)]:
        parts = grouped(members, *keys)
        cells = [summary(parts[setting], i) if setting in parts else "" for i, setting in columns]
        rows.append([family, len(grouped(members, "layer")), *cells])
    return table(["Family", "Layers", *headers], rows)


def worst_layers(*runs):
    results = [result for run in runs for result in run["results"] if result["threads"] == 1]
    rows = []
    for result in sorted(results, key=lambda result: result["speed_ups"][1])[:10]:
        times = result["seconds"]
        peer = min((name for name in times if name not in OURS), key=times.get)
        rows.append([result["layer"], peer, *(f"{r:.2f}" for r in result["speed_ups"][::-1])])
    return table(["Layer", "Fastest", "frozen / fastest", "live / aten"], rows)


def dtypes(data):
    runs = {name: data[name]["results"] for name in ("bfloat16", "float16", "float64")}
    return table(
        ["dtype", "Layers", "live / aten"], [[k, len(v), summary(v, 0)] for k, v in runs.items()]
    )


def whisper(run):
    names, rows = list(run["results"][0]["seconds"]), []
    for (layer, batch), (one, two) in grouped(run["results"], "layer", "batch").items():
        times = (f"{one['seconds'][name] * 1e3:.2f}" for name in names)
        scaling = (f"{one['seconds'][name] / two['seconds'][name]:.2f}" for name in OURS)
        sizes = (f"{one[key] / 1e6:.1f}" for key in ("scratch_bytes", "matrix_bytes"))
        rows.append([layer, batch, *times, ", ".join(scaling), *sizes])
    return table(
        ["Layer", "Batch", *names, "Gain from 2 threads", "Scratch (MB)", "Matrix (MB)"], rows
    )


def models(run):
    names, rows = list(run["results"][0]["seconds"]), []
    for result in run["results"]:
        times = (f"{result['seconds'][name] * 1e3:.1f}" for name in names)
        rows.append(
            [result["model"], result["threads"], *times, *(f"{r:.2f}" for r in result["speed_ups"])]
        )
    new_length = max(result.get("new_length", 0) for result in run["results"])
    return (
        table(["Model", "Threads", *names, "convert / eager", "compiled / fastest"], rows)
        + f"\n\nAt a length that it has not seen, HiFi-GAN takes {new_length:.2f} times as long "
        "as at a repeated one."
    )


def planner(run):
    rows, results = [], run["results"]
    for i, mode in enumerate(OURS):
        near = sum(result["speed_ups"][i] >= 1 / 1.1 for result in results)
        rows.append([mode, summary(results, i), f"{near} of {len(results)}"])
    return table(["Weights", "Against the best", "Within 10%"], rows)


def page(data, commands):
    def section(title, text, body, *names):
        lines = "".join(f"{commands[name]}\n" for name in names)
        return f"## {title}\n\n{text}\n\n{body}" + (f"\n\n```text\n{lines}```" if names else "")

    def families(title, text, name):
        return section(title, text, by_family(data[name]), name)

    cap = "The same CPU, with us, aten and oneDNN capped to AVX2."
    capped = [families("AVX2", cap, "avx2")] if "avx2" in data else []
    machine = data["layers"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        "\n\n".join(
            [
                "# Results",
                f"Written by `make report` on {machine['cpu']}, with "
                f"{machine['instruction_set']}; {versions}.\n"
                "A figure is a speed-up: the geometric mean, then the worst layer in "
                "brackets. [Benchmarks](benchmarks.md) has the method.",
                families(
                    "Layers of real models", "![Speed-up for each family](families.png)", "layers"
                ),
                families(
                    "Random layers",
                    "These played no part in tuning. Batch 1, on one thread.",
                    "random",
                ),
                families(
                    "Random layers in batches",
                    "Batch 8. The peers are aten and oneDNN.",
                    "random_batch",
                ),
                families(
                    "Random layers after a ReLU",
                    "Half of each input is zeros, which layers with no tiles may skip.",
                    "random_relu",
                ),
                section(
                    "The ten worst layers",
                    "Of the real and the random ones, at batch 1 on one thread.",
                    worst_layers(data["layers"], data["random"]),
                ),
                section(
                    "Whisper's layers",
                    "Milliseconds on one thread. The gain is for live and for frozen weights."
                    " Scratch is one thread's, with the packed\n"
                    "live weight, and stands beside the whole im2col matrix.\n\n![Times for "
                    "Whisper's layers](whisper.png)",
                    whisper(data["whisper"]),
                    "whisper",
                ),
                section(
                    "Whole models",
                    "Milliseconds, with random weights. Inductor has freezing on. Compiled is"
                    " `freeze` plus our backend. Mimi runs its\n"
                    "convolutions on one frame, wav2vec2 its feature encoder, and Whisper its"
                    " encoder.",
                    models(data["models"]),
                    "models",
                ),
                families(
                    "Training",
                    "Forward plus backward. Batch 32 leaves out the larger layers.",
                    "training",
                ),
                families("Training on random layers", "As above.", "random_training"),
                families(
                    "int8",
                    "Channels first and last. The fastest is the better of "
                    "`torch.ops.quantized` and ONNX Runtime. Our weights fill 8 bits evenly,\n"
                    "which is our worst case. Theirs have 7, since they saturate on more "
                    "without VNNI.",
                    "int8",
                ),
                families("int8 on random layers", "As above, on one thread.", "random_int8"),
                families(
                    "int8 with normal weights",
                    "The real layers on one thread. Our weights have 8 bits, and are drawn from a "
                    "normal distribution and scaled for each filter.",
                    "int8_normal",
                ),
                families(
                    "int8 with 7-bit weights",
                    "The real layers on one thread, with the weights that the peers get.",
                    "int7",
                ),
                *capped,
                section(
                    "Other dtypes",
                    "Against aten in the same dtype.",
                    dtypes(data),
                    "bfloat16",
                    "float16",
                    "float64",
                ),
                families(
                    "Interfaces and untidy inputs",
                    "Live weights against aten eager. The int8 functions pack on each call, "
                    "and `torch.ops.quantized` does not.",
                    "interfaces",
                ),
                section(
                    "The planner",
                    "Its choice against forcing each algorithm.",
                    planner(data["planner"]),
                    "planner",
                ),
            ]
        )
        + "\n"
    )
