import argparse
import json
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import hal
from benchmarks import real_scores, topk
from benchmarks.report import Table
from benchmarks.topk import host, inputs, speed, window
from benchmarks.topk.peers import VLLM_LIBRARY, Peers
from benchmarks.topk.run import Run
from hal.bench import timing
from hal.cli.output import versions

FORMAT_VERSION = 1
SECTIONS = {"speed": speed, "inputs": inputs, "window": window, "host": host}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    backend = hal.get_backend(args.backend, strict=True)
    real = real_scores.load(args.real) if args.real else None
    run = Run(backend, timing.measure_limit(backend.device), Peers(backend, args.vllm), real)
    device = backend.platform.device_name(backend.device)
    print(f"{device}; {', '.join(f'{name} {version}' for name, version in versions().items())}.")
    print(f"Limit: {run.limit.launch_us:.1f} µs a launch, {run.limit.bytes_per_second / 1e9:.0f} GB/s.\n")

    tables: list[Table] = []
    for name in args.sections or SECTIONS:
        start = time.perf_counter()
        try:
            for table in SECTIONS[name].tables(run):
                tables.append(table)
                print(table.markdown(), flush=True)
        except Exception:
            run.failures.append(f"section {name}: {traceback.format_exc()}")
        print(f"({name} took {time.perf_counter() - start:.0f} s)", file=sys.stderr)
        if args.json:  # after each section, so that a run that is cut short leaves what it has
            args.json.write_text(json.dumps(_report(run, device, tables), indent=1))
    for line in [*run.peers.notes, *(f"FAILED: {failure}" for failure in run.failures)]:
        print(f"- {line}")
    return int(bool(run.failures))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.topk", description=topk.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    sections = "\n".join(f"{name}: {module.__doc__}" for name, module in SECTIONS.items())
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"(default: all)\n{sections}")
    parser.add_argument("--backend", default="cuda", help="(default: cuda)")
    parser.add_argument("--vllm", type=Path, metavar="LIB_DIR", help=f"the folder of vLLM's {VLLM_LIBRARY}")
    parser.add_argument("--real", type=Path, metavar="FILE", help="from `python -m benchmarks.real_scores FILE`")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_intermixed_args(argv)
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"SECTION must be one of {list(SECTIONS)}, got {sorted(unknown)}")
    return args


def _report(run: Run, device: str, tables: Sequence[Table]) -> dict[str, object]:
    return {
        "format_version": FORMAT_VERSION,
        "device": device,
        "versions": versions(),
        "limit": run.limit._asdict(),
        "tables": [vars(table) | {"floors": [floor._asdict() for floor in table.floors]} for table in tables],
        "notes": run.peers.notes,
        "failures": run.failures,
    }


if __name__ == "__main__":
    try:
        sys.exit(main())
    except hal.Error as error:
        sys.exit(str(error))
