"""The command line. Each command is a module with `add_arguments` and `run_command`; its docstring is its help."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from faceshards.plugins import import_class
from supcon_mpl.common.errors import RankLostError, StoppedBySignal, UserError

COMMANDS = (
    "demo",
    "shard",
    "inspect",
    "train",
    "adapt",
    "evaluate",
    "predict",
    "export",
    "experiment",
    "compare",
    "files",
    "doctor",
)
MODEL_LOADING_COMMANDS = ("evaluate", "predict", "export")


class _CommandParser(argparse.ArgumentParser):
    """A parser whose epilog is computed only when its help is shown, because that may need slow imports."""

    format_epilog: Callable[[], str] | None = None

    def format_help(self) -> str:
        text = super().format_help()
        return f"{text}\n{self.format_epilog()}" if self.format_epilog else text


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="supcon-mpl", description="Train deepfake face detectors.")
    # The deepspeed launcher puts this before the command; the rank is read from LOCAL_RANK.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.format_epilog = getattr(module, "format_epilog", None)
        if name in MODEL_LOADING_COMMANDS:
            command.add_argument(
                "--trust", action="append", metavar="module:Class", help="import a model's custom head"
            )
        command.set_defaults(run_command=module.run_command)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args, extra_arguments = parser.parse_known_args(argv)
    if "overrides" in args and not any(argument.startswith("-") for argument in extra_arguments):
        args.overrides += extra_arguments  # settings may also come after the options
    elif extra_arguments:
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    try:
        for name in getattr(args, "trust", None) or ():
            import_class(name)
        args.run_command(args)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        print(f"error: this needs {error.name}; install supcon-mpl's cu13 or cu12 extra", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # as after `| head`
        os._exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(130)
    except StoppedBySignal as error:
        print(error, file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL)
    except RankLostError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # a normal exit would wait for the lost rank
