"""The `stagecast` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from stagecast.cli.installation import HOW_TO_COMPLETE, missing_for_workflow
from stagecast.errors import StagecastError
from stagecast.model.stages import Backend

SECONDS_A_DAY = 86_400
SELECT_HELP = "models, as a,b (default: the project's selection)"
TARGETS = {
    "bundle": "put each verified precision in a folder that loads by itself",
    "evaluate": "score the deployed model on the whole evaluation set",
    "benchmark": "time the deployed model on each backend",
}


def require_workflow() -> None:
    if missing := missing_for_workflow():
        sys.exit(
            f"error: this installation lacks {' and '.join(missing)}, so only `build`, `verify` and `doctor` work. "
            f"For the rest, run {HOW_TO_COMPLETE}"
        )


def run(snakemake_arguments: Sequence[str]) -> None:
    from stagecast.cli.workflow import snakemake_command
    from stagecast.workflow.server_start import start_server_ahead

    require_workflow()
    start_server_ahead()
    os.execv(sys.executable, [*snakemake_command("stagecast.workflow.snakemake_main"), *snakemake_arguments])


def make(arguments: argparse.Namespace) -> None:
    require_workflow()
    from stagecast.cli.goals import make

    options = ["--cores", arguments.cores]
    if arguments.verbose:
        options.append("--verbose")
    sys.exit(make(arguments.target, arguments.select, options, arguments.partial))


def show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def doctor(arguments: argparse.Namespace) -> None:
    from stagecast.cli.doctor import doctor

    show(doctor())
    if arguments.selftest:
        from stagecast.cli.selftest import selftest

        print()
        show(selftest())


def inspect(arguments: argparse.Namespace) -> None:
    from stagecast.cli.inspect import inspect

    show(inspect(arguments.model))


def placement(arguments: argparse.Namespace) -> None:
    from stagecast.cli.inspect import placement

    show(placement(arguments.model, arguments.precision))


def predict(arguments: argparse.Namespace) -> None:
    from stagecast.cli.predict import predict

    options = {key: getattr(arguments, key) for key in ("columns", "intensity_max", "topic", "sweeps")}
    reading = dict(arguments.arg) | {key: value for key, value in options.items() if value is not None}
    show(predict(arguments.model, arguments.frames, arguments.precision, arguments.backend, arguments.output, reading))


def reader_argument(text: str) -> tuple[str, object]:
    import yaml

    key, equals, value = text.partition("=")
    with suppress(yaml.YAMLError):
        if equals:
            return key, yaml.safe_load(value)
    raise argparse.ArgumentTypeError(f"expected KEY=VALUE with a value in YAML, found '{text}'")


def schema(arguments: argparse.Namespace) -> None:
    from stagecast.cli.json_schema import json_schema

    print(json.dumps(json_schema(arguments.kind), indent=1))


def fit(arguments: argparse.Namespace) -> None:
    from stagecast.graph.quantization.qat import fit_quantized
    from stagecast.model.checkpoints import RANGES_KEY, save_tensors
    from stagecast.model.fit import fit
    from stagecast.model.project import read_model

    output: Path = arguments.output
    if output.suffix != ".safetensors":
        raise StagecastError(f"--output {output}: the name must end in .safetensors.")
    if output.exists() and not arguments.force:
        raise StagecastError(f"{output} exists. Choose another name, or replace it with --force.")
    config = read_model(Path(), arguments.model)
    log = partial(print, flush=True)
    if arguments.qat:
        model, ranges = fit_quantized(config, Path(), arguments.device, log)
        save_tensors(output, model.state_dict(), {RANGES_KEY: json.dumps(ranges)})
    else:
        model = fit(config, Path(), arguments.device, log)
        save_tensors(output, model.state_dict())
    print(f"wrote {output}")


def init(arguments: argparse.Namespace) -> None:
    from stagecast.cli.init import init

    print(init(arguments.folder))


def status(arguments: argparse.Namespace) -> None:
    from stagecast.cli.status import status

    show(status(arguments.select))


def debug(arguments: argparse.Namespace) -> None:
    from stagecast.cli.debug import debug

    show(debug(arguments.model, arguments.precision, arguments.backend))


def build(arguments: argparse.Namespace) -> None:
    from stagecast.cli.build import build

    print(f"built {build(arguments.bundle, arguments.plugin_library)}")


def verify(arguments: argparse.Namespace) -> None:
    from stagecast.report.terminal import summary
    from stagecast.verify.bundle_checks import verify

    report = verify(arguments.bundle)
    print(summary([report]))
    sys.exit(1 if report.verdict == "failed" else 0)


def prune(arguments: argparse.Namespace) -> None:
    from stagecast.model.project import read_project
    from stagecast.workflow.store import Store

    folder = Path(read_project(Path()).settings.store).expanduser()
    count, size = Store(folder).prune(arguments.days * SECONDS_A_DAY)
    print(f"removed {count} entries, {size / 2**20:,.1f} MiB")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stagecast", description="From a multi-stage PyTorch checkpoint to verified TensorRT engines."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the workflow in this folder; takes Snakemake's arguments")

    for target, purpose in TARGETS.items():
        command = commands.add_parser(target, help=purpose)
        command.add_argument("select", nargs="?", help=SELECT_HELP)
        command.add_argument("--cores", default="all", help="default: all")
        command.add_argument("--verbose", action="store_true", help="show Snakemake's own output")
        if target == "bundle":
            command.add_argument("--partial", action="store_true", help="accept the verdict `partial`, and mark it")
        command.set_defaults(handler=make, target=target, partial=False)

    command = commands.add_parser("init", help="start a project with the demo in it")
    command.add_argument("folder", type=Path, nargs="?", default=Path())
    command.set_defaults(handler=init)

    command = commands.add_parser("doctor", help="show what is installed, and what this machine can build and run")
    command.add_argument("--selftest", action="store_true", help="also build small engines, and run them on a GPU")
    command.set_defaults(handler=doctor)

    command = commands.add_parser("inspect", help="show a model's stages, shapes and profiles")
    command.add_argument("model")
    command.set_defaults(handler=inspect)

    command = commands.add_parser("placement", help="show which layers would be quantized, and build nothing")
    command.add_argument("model")
    command.add_argument("precision", nargs="?", choices=["int8", "fp8"], default="int8")
    command.set_defaults(handler=placement)

    command = commands.add_parser("predict", help="run a deployed model on frames, and draw the results")
    command.add_argument("model")
    command.add_argument("frames", type=Path, nargs="*", help="files, folders or bags (default: those verified)")
    command.add_argument("--precision", help="default: fp16, or else the model's first")
    command.add_argument("--backend", choices=list(map(str, Backend)), help="default: tensorrt on a GPU, else onnx")
    command.add_argument("--output", type=Path, help="default: results/MODEL/PRECISION/predictions")
    command.add_argument("--columns", type=lambda names: names.split(","), help="what the files hold: x,y,z,intensity")
    command.add_argument("--intensity-max", type=float, help="the sensor's largest intensity (default: 255)")
    command.add_argument("--topic", help="a bag's topic of point clouds or images")
    command.add_argument("--sweeps", type=int, help="how many point clouds make a frame")
    command.add_argument(
        "--arg", type=reader_argument, action="append", default=[], metavar="KEY=VALUE", help="as under data.args"
    )
    command.set_defaults(handler=predict)

    command = commands.add_parser("schema", help="print the JSON Schema of a config file, for editors")
    command.add_argument("kind", nargs="?", choices=["model", "project"], default="model")
    command.set_defaults(handler=schema)

    command = commands.add_parser("status", help="show what the next run would redo, and why")
    command.add_argument("select", nargs="?", help=SELECT_HELP)
    command.set_defaults(handler=status)

    command = commands.add_parser("debug", help="find the first node at which a graph leaves the reference")
    command.add_argument("model")
    command.add_argument("precision")
    command.add_argument("--backend", choices=["probe", "tensorrt"], default="probe", help="default: the range probe")
    command.set_defaults(handler=debug)

    command = commands.add_parser("build", help="build a bundle's engines for this machine")
    command.add_argument("bundle", type=Path)
    command.add_argument("--plugin-library", type=Path, action="append", default=[], help="in place of the bundle's")
    command.set_defaults(handler=build)

    command = commands.add_parser("verify", help="run a bundle's engines here, against its reference outputs")
    command.add_argument("bundle", type=Path)
    command.set_defaults(handler=verify)

    command = commands.add_parser("prune", help="remove old entries from the store; results stay")
    command.add_argument("--days", type=float, default=30, help="unused for this long (default: 30; 0 empties it)")
    command.set_defaults(handler=prune)

    command = commands.add_parser("fit", help="train a model on its config's frames")
    command.add_argument("model", help="a name in config/models/")
    command.add_argument("--output", type=Path, required=True, help="the .safetensors file to write")
    command.add_argument("--qat", action="store_true", help="fine-tune its checkpoint for INT8")
    command.add_argument("--device", default="cpu")
    command.add_argument("--force", action="store_true", help="replace an existing file")
    command.set_defaults(handler=fit)
    return parser


def main() -> None:
    if sys.argv[1:2] == ["run"]:  # its arguments are Snakemake's, so they are not parsed here
        run(sys.argv[2:])
    arguments = build_parser().parse_args()
    try:
        arguments.handler(arguments)
    except StagecastError as error:
        sys.exit(f"error: {error}")
    except ImportError:
        require_workflow()
        raise
    except OSError as error:
        if not error.filename:
            raise
        sys.exit(f"error: {error.filename}: {error.strerror}.")
