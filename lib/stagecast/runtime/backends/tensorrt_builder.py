"""An ONNX file to a strongly typed engine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagecast.atomic import replacing
from stagecast.errors import BackendError, MissingPluginError
from stagecast.runtime.backends.signature import Profile, Signature
from stagecast.runtime.backends.target import Target
from stagecast.runtime.backends.tensorrt_library import Library, library_for

if TYPE_CHECKING:
    import onnx
    import tensorrt

# TensorRT's names of types, where they are not NumPy's in capitals.
NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
PARSE_ADVICE = "Move that call to a TorchStage, or write it with other operators."
_PLUGIN_ADVICE = "If a plugin implements the operator, list its library in tensorrt.plugin_libraries."
_UNKNOWN_OPERATOR = re.compile("plugin|no importer|op type .* not supported", re.IGNORECASE)


def build_engine(
    onnx_file: Path,
    signature: Signature,
    profile: Profile,
    target: Target,
    workspace_size: int = 4 << 30,
    plugin_libraries: Sequence[Path] = (),
    timing_cache: Path | None = None,
) -> memoryview:
    """Returns the serialized engine. Raises BackendError if this machine cannot build it, or as `parse_graph` does."""
    target.check_machine()
    builder, network, _parser = parse_graph(onnx_file, signature, target, plugin_libraries)
    library = library_for(target)
    trt, check = library.module, library.check

    config = check(builder.create_builder_config(), "create a builder config")
    # TF32 rounds the operands of an fp32 product to fp16's 10 bits, and it is on by default.
    config.clear_flag(trt.BuilderFlag.TF32)
    check(not config.get_flag(trt.BuilderFlag.TF32), "turn TF32 off")
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_size)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if library.is_rtx and not target.is_portable:
        rtx_config: Any = config
        rtx_config.num_compute_capabilities = 1
        check(rtx_config.set_compute_capability(trt.ComputeCapability.CURRENT, 0), "target this GPU")
    if profile:
        shapes = check(builder.create_optimization_profile(), "create a profile")
        for name, limits in profile.items():
            if name in signature.inputs:
                order = signature.inputs[name].stored_order
                dimensions = [trt.Dims(order(shape)) for shape in (limits.min, limits.opt, limits.max)]
                shapes.set_shape(name, *dimensions)
        check(config.add_optimization_profile(shapes) >= 0, "accept the profile")
    # TensorRT-RTX times no kernels while it builds.
    timings = None if library.is_rtx or not timing_cache else _use_timings(library, config, timing_cache)
    engine: Any = check(builder.build_serialized_network(network, config), f"build {onnx_file}")
    if timings and timing_cache:
        timings.combine(_read_timings(config, timing_cache), False)  # what other jobs added meanwhile
        with replacing(timing_cache) as partial:
            partial.write_bytes(timings.serialize())
    return memoryview(engine)


def parse_graph(
    onnx_file: Path, signature: Signature, target: Target, plugin_libraries: Sequence[Path] = ()
) -> tuple[tensorrt.Builder, tensorrt.INetworkDefinition, tensorrt.OnnxParser]:
    """Keep the parser until the engine is built, since it holds the weights.

    Raises:
        MissingPluginError: The graph has a custom operator, and no plugin library is configured.
        BackendError: TensorRT refuses the graph for another reason, or would change one of its types.
    """
    _refuse_float64(onnx_file)
    library = library_for(target)
    library.load_plugins(plugin_libraries)
    trt, check = library.module, library.check

    builder: tensorrt.Builder = check(trt.Builder(library.logger), "create a builder")
    # There is no precision flag, and none should be added. A flag lets the builder choose types layer by
    # layer, by timing, so that the engine would compute something that the reviewed graph does not say.
    # In a strongly typed network the ONNX types bind, fp32 islands included.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = check(builder.create_network(flags), "create a network")
    parser: tensorrt.OnnxParser = check(trt.OnnxParser(network, library.logger), "create a parser")
    if not parser.parse_from_file(str(onnx_file)):
        raise _parse_failure(parser, onnx_file, has_plugins=bool(plugin_libraries))
    _compare_types(network, signature, onnx_file)
    return builder, network, parser


def _refuse_float64(onnx_file: Path) -> None:
    """TensorRT's parser takes float64 for float32 without a word."""
    import onnx

    graph = onnx.load(onnx_file, load_external_data=False).graph
    double = onnx.TensorProto.DOUBLE
    places = [f"input '{value.name}'" for value in graph.input if value.type.tensor_type.elem_type == double]
    places += _nodes_in_float64(graph, set())
    if places:
        raise BackendError(
            f"{onnx_file}: {places[0]} is float64, which TensorRT would round to float32. Move that arithmetic to "
            "a TorchStage and hand the graph its float32 result, or write it in float32 if that is enough."
        )


def _nodes_in_float64(graph: onnx.GraphProto, outer_constants: set[str]) -> Iterator[str]:
    """The nodes at which float64 begins: from a constant, or from an attribute that names the type."""
    import onnx

    double = onnx.TensorProto.DOUBLE
    constants = outer_constants | {tensor.name for tensor in graph.initializer if tensor.data_type == double}
    for node in graph.node:
        types = [each.i if each.name in ("to", "dtype") else each.t.data_type for each in node.attribute]
        if double in types or not constants.isdisjoint(node.input):
            yield f"node '{node.name}' ({node.op_type})"
        for attribute in node.attribute:
            if attribute.HasField("g"):  # the body of an If or a Loop
                yield from _nodes_in_float64(attribute.g, constants)


def _compare_types(network: tensorrt.INetworkDefinition, signature: Signature, onnx_file: Path) -> None:
    """A strongly typed engine has its network's types, and only those can be read without a GPU."""
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    tensors += [network.get_output(index) for index in range(network.num_outputs)]
    found = {tensor.name: NUMPY_NAMES.get(tensor.dtype.name, tensor.dtype.name.lower()) for tensor in tensors}
    for name, declared in (signature.inputs | signature.outputs).items():
        in_engine = found.get(name, "absent")
        if in_engine != declared.dtype:
            raise BackendError(
                f"{onnx_file}: '{name}' is {declared.dtype} in the graph, but {in_engine} in the engine. "
                "Convert it in a TorchStage, so that the graph has the type that TensorRT gives it."
            )


def _use_timings(library: Library, config: tensorrt.IBuilderConfig, path: Path) -> Any:
    """TensorRT refuses timings from a card with other properties, even one of the same name. It then starts anew."""
    timings = _read_timings(config, path)
    if not config.set_timing_cache(timings, False):
        library.forget_errors()
        timings = config.create_timing_cache(b"")
        library.check(config.set_timing_cache(timings, False), "use an empty timing cache")
    return timings


def _read_timings(config: tensorrt.IBuilderConfig, path: Path) -> Any:
    stored = config.create_timing_cache(path.read_bytes()) if path.exists() else None
    return stored or config.create_timing_cache(b"")


def _parse_failure(parser: tensorrt.OnnxParser, onnx_file: Path, has_plugins: bool) -> BackendError:
    errors: list[Any] = [parser.get_error(index) for index in range(parser.num_errors)]
    problems = _distinct_problems(errors)
    heading = f"TensorRT cannot parse {onnx_file}."
    if not any(_UNKNOWN_OPERATOR.search(error.desc()) for error in errors):
        names_a_node = any(error.node_name() for error in errors)
        advice = [PARSE_ADVICE] if names_a_node else []
        return BackendError("\n  ".join([heading, *problems, *advice]))
    # A custom operator with no library configured only waits for its plugin. Any other unknown operator is a failure.
    if not has_plugins and _are_custom(onnx_file, {error.node_name() for error in errors}):
        # Without the folder the note is the same for every precision, and is shown once.
        heading = f"TensorRT cannot parse {onnx_file.name}."
        return MissingPluginError("\n  ".join([heading, *problems, _PLUGIN_ADVICE]))
    return BackendError("\n  ".join([heading, *problems, _PLUGIN_ADVICE]))


def _distinct_problems(errors: Sequence[Any]) -> list[str]:
    """A line for the first node that has each problem."""
    lines: dict[tuple[str, str], str] = {}
    for error in errors:
        operator, problem = error.node_operator(), error.desc()
        # For an operator that it knows but lacks, the parser gives only the text of its failed assertion.
        if problem.strip() == "false":
            problem = "TensorRT does not support this operator"
        lines.setdefault((operator, problem), f"node '{error.node_name()}' ({operator}): {problem}")
    return list(lines.values())


def _are_custom(onnx_file: Path, node_names: set[str]) -> bool:
    import onnx

    nodes = onnx.load(onnx_file, load_external_data=False).graph.node
    return any(node.domain for node in nodes if node.name in node_names)
