"""Running `forward` on the frames, and noting each call of a module: what it takes and gives, and who reads that."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from stagecast.model.building import as_predictions, call_forward, forward_inputs
from stagecast.model.calls import Arguments, hand_back, handled_by, intercepting
from stagecast.model.found import ROOT
from stagecast.model.nesting import Leaves, Nest, NotData, flatten, plain, rebuild
from stagecast.model.state import StateFingerprint, version_of
from stagecast.model.trees import tree_leaves
from stagecast.model.watches import FunctionWatch, OperatorWatch

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")


@dataclass(eq=False)
class Value:
    """A tensor that a call took or gave."""

    label: str
    shape: list[int]
    dtype: str
    writer: Call | None = None  # for a result, the call that gave it
    # The same tensor one step earlier: for an argument, a sibling call's result; for a result, the call's own argument.
    origin: Value | None = None
    readers: set[Call | None] = field(default_factory=set)  # the writer's siblings; None for their parent's own code


@dataclass(eq=False)
class Call:
    """One call of a module. Calls with the same parent are siblings.

    `takes` and `gives` are the nests of its arguments and of its result. `reads` and `writes` are the tensors in them.
    """

    path: str
    parent: Call | None
    frame: int
    line: str  # of the user's code that made it
    has_weights: bool
    takes: Nest = None
    reads: list[Value] = field(default_factory=list)
    gives: Nest = None
    writes: list[Value] = field(default_factory=list)
    fills: str | None = None  # a dict among the arguments that it writes its results into, and returns
    used: set[int] = field(default_factory=set)  # the places in `reads` of the tensors that it looks at
    overwritten: set[int] = field(default_factory=set)  # and of those that it writes to
    obstacle: str | None = None  # why no engine can stand for it
    arithmetic: int = 0  # floating-point operations in products and convolutions
    operators: int = 0
    children: list[Call] = field(default_factory=list)


class Survey:
    """Each `run` adds one frame's tree of calls to `roots`. `root_only` skips the calls inside `forward`."""

    def __init__(self, model: torch.nn.Module, is_sequence: bool = False, root_only: bool = False) -> None:
        self.roots: list[Call] = []
        self._model = model
        self._is_sequence = is_sequence
        modules = [] if root_only else list(model.named_modules())[1:]
        self._paths = {module: path for path, module in modules}
        self._last_state = {module: StateFingerprint(module) for module in (model, *self._paths)}
        self._has_run: set[torch.nn.Module] = set()
        self._stack: list[Call] = []
        self._written = WeakTensorKeyDictionary()  # for each tensor, a Value from each call that returned it
        self._given = WeakTensorKeyDictionary()  # for each tensor, the calls that took it, and its place in `reads`

    def run(self, sample: Mapping[str, Any]) -> None:
        arguments: Any = forward_inputs(self._model, sample)

        def forward() -> Any:
            return as_predictions(call_forward(self._model, arguments))

        self._watch = FunctionWatch(self._note_use)
        try:
            with torch.no_grad(), intercepting(self._paths), handled_by(self._observe):  # noqa: SIM117
                with OperatorWatch(self._watch), self._watch:
                    self._observe(self._model, arguments, forward)
        finally:
            # So that no tensor, and no weak reference to one, is left to the garbage collector.
            del self._watch
            self._written.clear()
            self._given.clear()

    def _observe(self, module: torch.nn.Module, arguments: Arguments, original_call: Callable[[], Any]) -> Any:
        if self._stack and module not in self._paths:
            return original_call()
        with self._watch.paused():
            call = self._begin(module)
            taken = self._note_arguments(call, module, arguments)
            versions = [version_of(tensor) for _, tensor in taken]
        self._stack.append(call)
        arithmetic_before = self._watch.arithmetic
        operators_before = self._watch.operators
        try:
            result = original_call()
            self._note_use(tree_leaves(plain(result)), is_handed_on=True)
        finally:
            self._stack.pop()
        call.arithmetic = self._watch.arithmetic - arithmetic_before
        call.operators = self._watch.operators - operators_before
        with self._watch.paused():
            call.overwritten = {place for place, (_, each) in enumerate(taken) if version_of(each) != versions[place]}
            self._note_state(call, module)
            return result if call.takes is None else self._note_result(call, arguments, taken, result)

    def _begin(self, module: torch.nn.Module) -> Call:
        parent = self._stack[-1] if self._stack else None
        path = self._paths.get(module, ROOT)
        has_weights = next(module.parameters(), None) is not None
        if parent is None:
            call = Call(path, None, len(self.roots), _defining_line(module), has_weights)
            self.roots.append(call)
            return call
        call = Call(path, parent, parent.frame, _calling_line(), has_weights)
        parent.children.append(call)
        if name := self._last_state[module].first_change(StateFingerprint(module)):
            call.obstacle = f"its attribute '{name}' is changed between its calls"
        return call

    def _note_arguments(self, call: Call, module: torch.nn.Module, arguments: Arguments) -> Leaves:
        try:
            call.takes, leaves = flatten(arguments)
        except NotData as error:
            call.obstacle = f"its argument {error}, which no engine can take"
            return []
        names = _parameter_names(module)
        for place, (path, tensor) in enumerate(leaves):
            position, dot, rest = path.partition(".")
            value = _value_of(f"{names.get(position, position)}{dot}{rest}", tensor)
            call.reads.append(value)
            self._given.setdefault(tensor, []).append((call, place))
            for result in self._written.get(tensor, []):
                if result.writer.parent is call.parent:
                    value.origin = result  # of several siblings, the last one counts
                    result.readers.add(call)
                else:
                    result.readers.add(self._reader_of(result))
        return leaves

    def _note_state(self, call: Call, module: torch.nn.Module) -> None:
        """What a module stores in its first call is a cache, unless the frames are a sequence."""
        state = StateFingerprint(module)
        is_lasting = self._is_sequence or (module in self._has_run and call.path != ROOT)
        if is_lasting and (name := self._last_state[module].first_change(state)):
            call.obstacle = f"it keeps state in '{name}'"
        self._last_state[module] = state
        self._has_run.add(module)

    def _note_result(self, call: Call, arguments: Arguments, taken: Leaves, result: Any) -> Any:
        if type(result) is dict:
            call.fills = next((str(key) for key, each in arguments.items() if each is result), None)
        try:
            call.gives, leaves = flatten(result)
            if call.parent and not _is_as_given(call, arguments, taken):
                call.obstacle = "it changes a list or a dict that it is given"
        except NotData as error:
            call.obstacle = f"in its result, {error}, which no engine can give"
            return result
        places = {id(tensor): place for place, (_, tensor) in enumerate(taken)} if call.parent else {}
        tensors = []
        for path, tensor in leaves:
            value = _value_of(path, tensor)
            value.writer = call
            place = places.get(id(tensor))
            if place is not None:  # the call returns one of its arguments
                value.origin = None if place in call.overwritten else call.reads[place]
                # A new object, as an engine would give, so that a later use of the argument is no use of the result.
                tensor = tensor.detach()
            call.writes.append(value)
            tensors.append(tensor)
            self._written.setdefault(tensor, []).append(value)
        if all(new is old for new, (_, old) in zip(tensors, leaves, strict=True)):
            return result
        return hand_back(rebuild(call.gives, tensors), arguments, call.fills)

    def _note_use(self, values: list[Any], is_handed_on: bool = False) -> None:
        """A call that only returns a tensor needs whoever computed it, but has not used it as an argument."""
        for tensor in values:
            if not isinstance(tensor, torch.Tensor):
                continue
            for value in self._written.get(tensor, []):
                value.readers.add(self._reader_of(value))
            if is_handed_on:
                continue
            for call, place in self._given.get(tensor, []):
                if call in self._stack:
                    call.used.add(place)

    def _reader_of(self, value: Value) -> Call | None:
        """The sibling of the value's writer that is running now. None if no sibling is."""
        assert value.writer
        return next((call for call in self._stack if call.parent is value.writer.parent), None)


def _is_as_given(call: Call, arguments: Arguments, taken: Leaves) -> bool:
    """Whether the arguments still hold what they did before the call, apart from the dict that it fills."""

    def unfilled(nest: Nest, leaves: Leaves) -> Any:
        parts = [part for key, part in zip(nest["keys"], nest["items"], strict=True) if str(key) != call.fills]
        return parts, [id(tensor) for path, tensor in leaves if path.partition(".")[0] != call.fills]

    return unfilled(*flatten(arguments)) == unfilled(call.takes, taken)


def _value_of(label: str, tensor: torch.Tensor) -> Value:
    return Value(label, list(tensor.shape), str(tensor.dtype))


def _parameter_names(module: torch.nn.Module) -> dict[str, str]:
    parameters = inspect.signature(module.forward).parameters.values()
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return {str(position): name for position, name in enumerate(named)}


def _calling_line() -> str:
    """The innermost line on the stack that belongs neither to torch nor to this package."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def _defining_line(module: torch.nn.Module) -> str:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
