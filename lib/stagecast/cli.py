"""The `stagecast` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from stagecast.errors import StagecastError


def packaged_project() -> Path:
    """The folder with the Snakefile and the demo: inside an installed wheel, or else the checkout."""
    package = Path(__file__).resolve().parent
    return package / "_project" if (package / "_project").is_dir() else package.parents[1]


def run(snakemake_arguments: Sequence[str]) -> None:
    project = packaged_project()
    command = [sys.executable, "-m", "snakemake", "--snakefile", str(project / "Snakefile")]
    os.execv(sys.executable, [*command, *snakemake_arguments])


def fit(arguments: argparse.Namespace) -> None:
    from stagecast.config.files import read_project
    from stagecast.fit import fit
    from stagecast.loading.checkpoints import save_tensors

    output: Path = arguments.output
    if output.suffix != ".safetensors":
        raise StagecastError(f"--output {output}: the name must end in .safetensors.")
    if output.exists() and not arguments.force:
        raise StagecastError(f"{output} exists. Choose another name, or replace it with --force.")
    config = read_project(Path(), {"select": arguments.model}).models[arguments.model]
    model = fit(config, Path(), arguments.device, lambda line: print(line, flush=True))
    save_tensors(output, model.state_dict())
    print(f"wrote {output}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stagecast", description="From a multi-stage PyTorch checkpoint to verified TensorRT engines."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the workflow in this folder; takes Snakemake's arguments")

    command = commands.add_parser("fit", help="train a model on its config's frames")
    command.add_argument("model", help="a name in config/models/")
    command.add_argument("--output", type=Path, required=True, help="the .safetensors file to write")
    command.add_argument("--device", default="cpu")
    command.add_argument("--force", action="store_true", help="replace an existing file")
    command.set_defaults(handler=fit)
    return parser


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    arguments = build_parser().parse_args()
    try:
        arguments.handler(arguments)
    except StagecastError as error:
        sys.exit(f"error: {error}")
