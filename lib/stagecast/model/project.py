"""Reading a project's YAML files into the schema, with errors that name file and key."""

from __future__ import annotations

import glob
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from stagecast.errors import ConfigError, choices
from stagecast.model.config import ModelConfig, ProjectConfig, Section, UnknownKey
from stagecast.model.stages import NAME_PATTERN

MAX_CONFIG_BYTES = 1 << 20
SWEEP_MARK = "@"  # between a model's name and one of its checkpoints'
_NUMBER_OR_BOOLEAN = r"-?\d+\.?\d*([eE][-+]?\d+)?|[Tt]rue|[Ff]alse"
SectionT = TypeVar("SectionT", bound=Section)


class _Loader(yaml.CSafeLoader):
    """Refuses a key that is given twice, of which PyYAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"duplicate key '{key.value}'", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-2 as a string, which would reach a model's `args` as one.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path}: larger than the 1 MiB that a config file may have.")
    try:
        with path.open("rb") as stream:
            content = yaml.load(stream, _Loader)
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict | None):
        raise ConfigError(f"{path}: expected `key: value` lines, found a {type(content).__name__}.")
    return content or {}


def parse(schema: type[SectionT], content: Mapping[str, Any], origin: object) -> SectionT:
    try:
        return schema.model_validate(dict(content))
    except ValidationError as error:
        problems = [f"{origin}: {_explain(problem)}" for problem in error.errors()]
        raise ConfigError("\n".join(problems)) from None


def _explain(problem: Mapping[str, Any]) -> str:
    keys = [str(key) for key in problem["loc"]]
    # Shorthands are expanded before validation; the path is shown as it was written.
    if keys[:2] == ["data", "all"] or keys[:3] == ["verification", "tolerance", "default"]:
        keys = [key for key in keys if key not in ("all", "default")]
    context = problem.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, UnknownKey):
        keys.append(cause.key)
    if cause:
        message = str(cause)
    elif problem["type"] in ("literal_error", "enum"):
        valid = re.findall(r"'([^']+)'", context["expected"])
        message = f"unknown value {problem['input']!r}. {choices(problem['input'], valid)}"
    elif problem["type"] == "missing":
        message = "this key is required."
    else:
        message = f"{problem['msg']}, found {problem['input']!r}."
    return f"{'.'.join(keys)}: {message}"


@dataclass(frozen=True)
class Project:
    """A folder with config/models/<name>.yaml, and the models selected in it."""

    root: Path
    settings: ProjectConfig
    models: dict[str, ModelConfig]


def config_file(model: str) -> str:
    return f"config/models/{model.partition(SWEEP_MARK)[0]}.yaml"


def read_project(root: Path, command_line: Mapping[str, Any] | None = None) -> Project:
    main_file = root / "config" / "config.yaml"
    content = read_yaml(main_file) if main_file.exists() else {}
    parse(ProjectConfig, content, main_file)  # alone first, so that its mistakes are not blamed on the command line
    settings = parse(ProjectConfig, {**content, **_typed(command_line or {})}, "--config")

    files = _model_files(root)
    chooser = "--config" if "select" in (command_line or {}) else main_file
    models: dict[str, ModelConfig] = {}
    for selected in settings.select or files:
        name = selected.partition(SWEEP_MARK)[0]
        if name not in files:
            raise ConfigError(f"{chooser}: select: unknown model '{name}'. {choices(name, files)}")
        if not re.fullmatch(NAME_PATTERN, name):
            raise ConfigError(f"{files[name]}: rename it, using letters, digits, '_', '-', '+' and '.'.")
        origin = f"{files[name]} (with override)" if settings.override else files[name]
        members = _sweep(name, read_yaml(files[name]), settings.override, root, origin)
        if selected != name and selected not in members:
            raise ConfigError(f"{chooser}: select: unknown model '{selected}'. {choices(selected, members)}")
        for member, member_content in members.items():
            if selected in (name, member):
                models[member] = parse(ModelConfig, member_content, origin)
    return Project(root, settings, models)


def _model_files(root: Path) -> dict[str, Path]:
    folder = root / "config" / "models"
    if misnamed := sorted(folder.glob("[!.]*.yml")):
        raise ConfigError(f"{misnamed[0]}: model files end in .yaml. Rename it.")
    files = {path.stem: path for path in sorted(folder.glob("[!.]*.yaml"))}
    if not files:
        raise ConfigError(
            f"{root.resolve()} has no {config_file('<name>')}. Run from a project's folder, or start one "
            "with `stagecast init`."
        )
    return files


def _typed(value: Any, is_argument: bool = False) -> Any:
    """Snakemake gives what is nested in a --config value as text. The schema converts all but a target's `args`."""
    if isinstance(value, Mapping):
        return {key: _typed(item, is_argument or key == "args") for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, is_argument) for item in value]
    if value == "null":
        return None
    if is_argument and isinstance(value, str) and re.fullmatch(_NUMBER_OR_BOOLEAN, value):
        return yaml.load(value, _Loader)
    return value


def read_model(root: Path, name: str) -> ModelConfig:
    models = read_project(root, {"select": [name]}).models
    if name not in models:
        raise ConfigError(f"'{name}' is a sweep. Name one of {', '.join(models)}.")
    return models[name]


def _sweep(
    name: str, content: dict[str, Any], override: dict[str, Any], root: Path, origin: object
) -> dict[str, dict[str, Any]]:
    """The model itself or, with `checkpoints`, one `<model>@<checkpoint name>` for each file."""
    weight_keys = {"checkpoint", "checkpoints"}
    if weight_keys & override.keys():  # either key overrides both
        content = {key: value for key, value in content.items() if key not in weight_keys}
    content = content | override
    if "checkpoints" not in content:
        return {name: content}

    given = content.pop("checkpoints")
    patterns = [given] if isinstance(given, str) else given
    are_texts = isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)
    if "checkpoint" in content or not patterns or not are_texts:
        raise ConfigError(f"{origin}: checkpoints: give a glob or a list of paths, and no `checkpoint` beside it.")
    paths = [path for pattern in patterns for path in _matching_checkpoints(pattern, root, origin)]
    members: dict[str, dict[str, Any]] = {}
    for path in dict.fromkeys(paths):
        member = name + SWEEP_MARK + re.sub(r"[^A-Za-z0-9_.+=\-]", "_", Path(path).stem)
        if member in members:
            raise ConfigError(
                f"{origin}: checkpoints: {members[member]['checkpoint']} and {path} would both be {member}. Rename one."
            )
        members[member] = content | {"checkpoint": path}
    return members


def _matching_checkpoints(pattern: str, root: Path, origin: object) -> list[str]:
    pattern = str(Path(pattern).expanduser())
    # A file's own name may hold characters that a glob would read as a pattern.
    if (root / pattern).exists() or not glob.has_magic(pattern):
        return [pattern]
    found = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if not found:
        raise ConfigError(f"{origin}: checkpoints: '{pattern}' matches no file.")
    return found
