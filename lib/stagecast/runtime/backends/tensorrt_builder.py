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


def build_engine(
    onnx_file: Path,
    signature: Signature,
    profile: Profile,
    target: Target,
    workspace_size: int = 4 << 30,
    plugin_libraries: Sequence[Path] = (),
    timing_cache: Path | None = None,
) -> memoryview:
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
                shapes.set_shape(name, *(trt.Dims(order(each)) for each in (limits.min, limits.opt, limits.max)))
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
    """The parser holds the weights, so it must live until the engine is built."""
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
    places += _nodes_in_float64(graph, {tensor.name for tensor in graph.initializer if tensor.data_type == double})
    if places:
        raise BackendError(
            f"{onnx_file}: {places[0]} is float64, which TensorRT would round to float32. Move that arithmetic to "
            "a TorchStage and hand the graph its float32 result, or write it in float32 if that is enough."
        )


def _nodes_in_float64(graph: onnx.GraphProto, constants: set[str]) -> Iterator[str]:
    """The nodes at which float64 begins: from a constant, or from an attribute that names the type."""
    import onnx

    double = onnx.TensorProto.DOUBLE
    for node in graph.node:
        types = [each.i if each.name in ("to", "dtype") else each.t.data_type for each in node.attribute]
        if double in types or not constants.isdisjoint(node.input):
            yield f"node '{node.name}' ({node.op_type})"
        for attribute in node.attribute:
            inner = {tensor.name for tensor in attribute.g.initializer if tensor.data_type == double}
            yield from _nodes_in_float64(attribute.g, constants | inner)


def _compare_types(network: tensorrt.INetworkDefinition, signature: Signature, onnx_file: Path) -> None:
    """A strongly typed engine has its network's types, and only those can be read without a GPU."""
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    tensors += [network.get_output(index) for index in range(network.num_outputs)]
    found = {tensor.name: NUMPY_NAMES.get(tensor.dtype.name, tensor.dtype.name.lower()) for tensor in tensors}
    for name, border in (signature.inputs | signature.outputs).items():
        if found.get(name) != border.dtype:
            raise BackendError(
                f"{onnx_file}: '{name}' is {border.dtype} in the graph, but {found.get(name, 'absent')} in the engine. "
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
    first = {(error.node_operator(), error.desc()): error.node_name() for error in reversed(errors)}
    lines = [f"node '{node}' ({operator}): {problem}" for (operator, problem), node in reversed(first.items())]
    message = "\n  ".join([f"TensorRT cannot parse {onnx_file}.", *lines])
    unknown = [
        error
        for error in errors
        if re.search("plugin|no importer|op type .* not supported", error.desc(), re.IGNORECASE)
    ]
    if unknown:
        advice = "If a plugin implements the operator, list its library in tensorrt.plugin_libraries."
        # Only a custom operator with no library configured is merely unfinished; the rest are faults.
        is_custom = not has_plugins and _are_custom(onnx_file, {error.node_name() for error in errors})
        return (MissingPluginError if is_custom else BackendError)(f"{message}\n  {advice}")
    return BackendError(message)


def _are_custom(onnx_file: Path, node_names: set[str]) -> bool:
    import onnx

    nodes = onnx.load(onnx_file, load_external_data=False).graph.node
    return any(node.domain for node in nodes if node.name in node_names)
