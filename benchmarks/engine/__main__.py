"""The command line, and the tables."""

import argparse
import contextlib
import functools
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import engine
from benchmarks.driver import FORMAT_VERSION, exit_with, heading
from benchmarks.engine import workloads
from benchmarks.engine.models import MODELS, Model
from benchmarks.engine.process import Engine, EngineFailed, describe
from benchmarks.report import Row, Table, ratio
from hal.cli.output import versions

Logprobs = Mapping[str, Sequence[float]]


def tables(model: Model, cache: str, with_triton: bool, about: dict[str, str]) -> Iterator[Table]:
    """Yield a model's times, and then its distances. `about` gets the device and vLLM's version."""
    title = f"{model.title}, random weights, cache {cache}"
    with (
        contextlib.closing(Engine(model, cache, None)) as default,
        contextlib.closing(Engine(model, cache, model.backend)) as ours,
    ):
        theirs, _ = default.run(describe), ours.run(describe)  # nothing is timed until both are up
        about.update(device=theirs["device"], vllm=theirs["vllm"])
        wanted, got = default.run(workloads.logprobs), ours.run(workloads.logprobs)
        rows = [compare(prompt, default, ours) for prompt in workloads.PROMPTS]
        rows += [compare(decode, default, ours) for decode in workloads.DECODES]
    yield Table(f"{title}: {model.backend} against {theirs['backend']}", rows)

    title += f": distance from {theirs['backend']}'s log-probabilities, in 0.001 nats"
    yield Table(title, [_distance(model.backend, got, wanted)])
    if with_triton and model.triton_backend is not None:  # only now, as the GPU may not hold three engines
        with contextlib.closing(Engine(model, cache, model.triton_backend)) as triton:
            yield Table(title, [_distance(model.triton_backend, triton.run(workloads.logprobs), wanted)])


def compare(workload: workloads.Prompt | workloads.Decode, default: Engine, ours: Engine) -> Row:
    """Time the engines' runs alternately, since a host's speed drifts by more than they differ. Take the medians."""
    for each in (default, ours):
        each.run(functools.partial(workloads.begin, workload))
    pairs = [[each.run(workloads.time_run) for each in (default, ours)] for _ in range(workloads.count_runs(workload))]
    theirs, own = map(statistics.median, zip(*pairs, strict=True))
    return {"workload": str(workload), "vLLM µs": theirs, "hal µs": own, "speed-up": ratio(theirs, own)}


def _distance(backend: str, got: Logprobs, wanted: Logprobs) -> Row:
    row: Row = {"backend": backend}
    for phase, values in wanted.items():
        errors = [1000 * abs(x - y) for x, y in zip(got[phase], values, strict=True)]
        row |= {f"{phase}, mean": statistics.fmean(errors), f"{phase}, max": max(errors)}
    return row


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.engine", description=engine.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    listing = "\n".join(f"{name}: {model.title}" for name, model in MODELS.items())
    parser.add_argument("models", nargs="*", metavar="MODEL[:CACHE]", help=f"(default: all)\n{listing}")
    parser.add_argument("--no-triton", action="store_true", help="do not start the third engine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_intermixed_args(argv)
    if unknown := {name.partition(":")[0] for name in args.models} - MODELS.keys():
        parser.error(f"MODEL must be one of {list(MODELS)}, got {sorted(unknown)}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    about: dict[str, str] = {}
    done: list[Table] = []
    failures: list[str] = []

    def save() -> None:
        if args.json:
            report = {"format_version": FORMAT_VERSION, **about, "versions": versions(), "weights": "random"}
            args.json.write_text(json.dumps(report | {"tables": list(map(vars, done)), "failures": failures}, indent=1))

    for choice in args.models or MODELS:
        name, _, cache = choice.partition(":")
        try:
            for table in tables(MODELS[name], cache or "auto", not args.no_triton, about):
                if not done:
                    print(heading(f"{about['device']}, vLLM {about['vllm']}"), end="\n\n")
                done.append(table)
                print(table.markdown(), flush=True)
                save()  # so that a run that is cut short leaves what it has
        except EngineFailed as error:
            failures.append(f"{choice}: {error}")
            print(f"- FAILED: {failures[-1]}\n", flush=True)
            save()
    return int(bool(failures))


if __name__ == "__main__":
    exit_with(main)
