"""`python -m torch_mmaops COMMAND`. A command is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from torch_mmaops.commands import bench, check, explain, generate, precompile
from torch_mmaops.runtime.gpu.compilers import CompilerUnavailable

COMMANDS = {
    "bench": bench,
    "check": check,
    "explain": explain,
    "generate": generate,
    "precompile": precompile,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_mmaops")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except (ValueError, CompilerUnavailable) as error:
        commands.choices[args.command].error(str(error))


if __name__ == "__main__":
    sys.exit(main())
