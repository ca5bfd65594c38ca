"""The time that `Backend.warmup` takes from an empty cache and from a full one, for each preset.

    python -m benchmarks.warmup [PRESET ...] [--tp N] [--backend B] [--json FILE]

Prints Markdown. Each warmup has a new process that has imported torch and started its device, as an engine's has. So
importing the compilers counts. Every preset starts from an empty cache of its own.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import hal
from benchmarks.driver import FORMAT_VERSION, exit_with
from benchmarks.report import Row, Table, at_most, column
from hal.cli.output import versions

COLD_SECONDS, WARM_SECONDS = 60, 5


def _warm_up(name: str, spec: hal.ModelSpec, cache_dir: str) -> hal.WarmupReport:
    backend = hal.get_backend(name)
    torch.empty(1, device=backend.device)
    return backend.warmup(spec, cache_dir=cache_dir, progress=False)


def _row(backend: str, preset: str, tp: int) -> Row:
    spec, spawn = hal.ModelSpec.from_config(preset, tp=tp), multiprocessing.get_context("forkserver")
    spawn.set_forkserver_preload(["torch"])
    with (
        tempfile.TemporaryDirectory() as cache_dir,
        concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        reports = []
        for state in ("empty", "full"):
            reports.append(fresh.submit(_warm_up, backend, spec, cache_dir).result())
            print(f"({preset}, {state} cache: {reports[-1]})", file=sys.stderr, flush=True)
    cold, warm = reports
    return {
        "preset": preset,
        "kernels": len(cold.compiled),
        "compilers' s": sum((item.seconds for item in cold.compiled), 0.0),
        "empty cache s": cold.seconds,
        "full cache s": warm.seconds,
        "compiled again": len(warm.compiled),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.warmup", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("presets", nargs="*", metavar="PRESET", help="(default: all)")
    parser.add_argument("--tp", type=int, default=1, metavar="N", help="(default: 1)")
    parser.add_argument("--backend", default="cuda", help="(default: cuda)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_intermixed_args(argv)
    if unknown := set(args.presets) - set(hal.ModelSpec.PRESETS):
        parser.error(f"PRESET must be one of {list(hal.ModelSpec.PRESETS)}, got {sorted(unknown)}")

    backend = hal.get_backend(args.backend)
    about = {"device": backend.platform.device_name(backend.device), "cores": os.cpu_count(), **versions()}
    print(", ".join(f"{name} {value}" for name, value in about.items()), end=".\n\n")
    rows = []
    for preset in args.presets or hal.ModelSpec.PRESETS:
        rows.append(_row(args.backend, preset, args.tp))
        if args.json:  # after each, so that a run that is cut short leaves what it has
            args.json.write_text(json.dumps({"format_version": FORMAT_VERSION, **about, "rows": rows}, indent=1))
    floors = [
        at_most("Seconds from an empty cache", column(rows, "empty cache s"), COLD_SECONDS),
        at_most("Seconds from a full cache", column(rows, "full cache s"), WARM_SECONDS),
    ]
    print(Table(f"Warmup with tp={args.tp}", rows, floors).markdown())
    return int(any(row["compiled again"] for row in rows))


if __name__ == "__main__":
    exit_with(main)
