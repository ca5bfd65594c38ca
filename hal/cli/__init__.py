"""The command line. Each subcommand is a module with `add_arguments` and `run`; its docstring is its help."""

import argparse
import importlib
from collections.abc import Sequence

import hal
from hal.cli import output
from hal.text import plain

COMMANDS = ("info", "conformance", "bench", "tune", "warmup", "replay", "new-backend")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status: 1 if it found a wrong kernel, 2 if it could not run as asked."""
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except hal.Error as error:
        output.console(stderr=True).print(plain(f"hal {args.command}: error: {error}"), soft_wrap=True)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hal", description=hal.__doc__)
    parser.add_argument("--version", action="version", version=f"hal {hal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
