"""Snakemake's command line, with stagecast's logger wherever jobs are run and the user has asked for no other output.

The logger is registered here, since Snakemake would find it only in an installed package of its own.
"""

import contextlib
import gc
import io
import sys
from argparse import ArgumentParser, Namespace

from snakemake.cli import args_to_api, parse_args
from snakemake.exceptions import print_exception
from snakemake.settings.enums import Quietness
from snakemake.utils import available_cpu_count
from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

from stagecast.workflow import progress

VERBOSE = "--verbose"


def main(words: list[str]) -> bool:
    """Whether it succeeded."""
    is_verbose = VERBOSE in words
    if is_verbose:
        words.remove(VERBOSE)  # a second one reaches Snakemake, which then adds its debugging messages
    registry = LoggerPluginRegistry()
    registry.register_plugin(registry.module_prefix + progress.NAME, progress)
    parser, arguments = parse_args(words) if is_verbose else _parse_quietly(words)
    if arguments.cores is None and arguments.jobs is None:
        arguments.cores = available_cpu_count()
    if not is_verbose and not _wants_other_output(arguments):
        arguments.logger = [progress.NAME]
    return args_to_api(arguments, parser)


def _parse_quietly(words: list[str]) -> tuple[ArgumentParser, Namespace]:
    """Snakemake announces its profile before there is any logger."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            return parse_args(words)
    except SystemExit:
        # Show only the mistake, since the usage before it is over a hundred lines long.
        _, separator, mistake = printed.getvalue().rpartition(": error: ")
        message = f"error: {mistake}See `stagecast run --help`.\n" if separator else mistake
        print(message, end="", file=sys.stderr)
        raise


def _wants_other_output(arguments: Namespace) -> bool:
    is_quiet = {Quietness.ALL, Quietness.PROGRESS, Quietness.RULES} & set(arguments.quiet or ())
    shows_more = arguments.dryrun or arguments.debug_dag or arguments.printshellcmds or arguments.show_failed_logs
    return bool(is_quiet or shows_more or arguments.logger)


if __name__ == "__main__":
    gc.freeze()  # what was imported is no garbage, and each collection would search it again
    try:
        sys.exit(0 if main(sys.argv[1:]) else 1)
    except Exception as error:
        print_exception(error)
        sys.exit(1)
