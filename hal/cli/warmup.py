"""Compile every kernel that a model can need into the disk cache. With --arch, this needs no GPU."""

import argparse
import inspect
from pathlib import Path

import hal
from hal.cli import output
from hal.text import plain

COUNTS = ("compiled", "loaded", "compiler's seconds")
SETTINGS = {
    "tp": (int, "the tensor-parallel size"),
    "dcp": (int, "the context-parallel size: ranks that divide each sequence's tokens"),
    "speculative_tokens": (int, "the most draft tokens of a sequence in a step"),
    "page_size": (int, "of the caches (default: the backend's)"),
    "dtype": (str, "of the activations: bf16, fp16 or fp32 (default: the config's)"),
    "cache_dtype": (
        str,
        "of the KV cache: as --dtype (the default), fp8, int8, or for MLA fp8_ds_mla or fp8_per_tensor",
    ),
    "indexer_dtype": (str, "of the indexer's cache: fp8, or as --dtype (default: both)"),
    "state_dtype": (str, "of KDA's state (default: fp32)"),
    "max_batch": (int, "the most sequences in a step"),
    "max_tokens": (int, "the most query tokens in a step"),
    "max_context": (int, "the most tokens in a sequence (default: the config's)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="compile for this architecture, such as sm90, instead of the device here")
    parser.add_argument("--backend", metavar="B", help="(default: the best one here, or cuda with --arch)")
    parser.add_argument("--cache-dir", type=Path, metavar="DIR", help="serve with HAL_CACHE_DIR set to the same")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes to compile in (default: one for each core)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_model_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `read_model` reads."""
    presets = ", ".join(hal.ModelSpec.PRESETS)
    parser.add_argument("config", metavar="CONFIG", help=f"a config.json, its folder, or one of {presets}")
    serving = parser.add_argument_group("how the model is served")
    parameters = inspect.signature(hal.ModelSpec.from_config).parameters
    for name, (kind, text) in SETTINGS.items():
        default = parameters[name].default
        aside = f" (default: {default})" if isinstance(default, int) else ""
        flag, metavar = f"--{name.replace('_', '-')}", "N" if kind is int else "TYPE"
        serving.add_argument(flag, type=kind, default=default, metavar=metavar, help=text + aside)


def read_model(args: argparse.Namespace) -> hal.ModelSpec:
    return hal.ModelSpec.from_config(args.config, **{name: getattr(args, name) for name in SETTINGS})


def run(args: argparse.Namespace) -> int:
    spec = read_model(args)
    how = {"cache_dir": args.cache_dir, "jobs": args.jobs}
    if args.arch is None:
        report = _backend(args.backend).warmup(spec, **how)
    else:
        report = hal.default_registry().precompile(spec, args.arch, backend=args.backend or "cuda", **how)
    if args.json:
        output.print_json(report.to_dict())
    else:
        _show(spec, report)
    return 0


def _backend(name: str | None) -> hal.Backend:
    """Return the backend. A build without a GPU that forgot --arch must fail, and not leave an empty cache."""
    backend = hal.get_backend(name)
    if name is None and backend.name == "reference":
        raise hal.BackendUnavailable(
            "there is no accelerator here: name the one to compile for, as in --arch sm90, or pass --backend reference"
        )
    return backend


def _show(spec: hal.ModelSpec, report: hal.WarmupReport) -> None:
    console = output.console()
    table = output.table("kernel", *COUNTS, numbers=COUNTS)
    for name in dict.fromkeys(item.name for item in (*report.compiled, *report.loaded)):
        compiled, loaded = ([item for item in items if item.name == name] for items in (report.compiled, report.loaded))
        table.add_row(plain(name), str(len(compiled)), str(len(loaded)), f"{sum(i.seconds for i in compiled):.1f}")
    if table.rows:
        console.print(table)
    served = f"tp={spec.tp}, dcp={spec.dcp}, activations in {spec.dtype}, cache in {spec.cache_dtype}"
    console.print(plain(f"{report}\n{served}"), soft_wrap=True)
