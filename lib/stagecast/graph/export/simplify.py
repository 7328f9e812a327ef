"""The parts of onnxscript's optimizer that change no value.

Its default list is not used, because these rules in it do:
- `x + 0`, `x - 0`, `x * 1` and `x / 1` match constants that are merely close, so an epsilon is dropped;
- a ScatterND that covers its whole target is taken for an assignment, even where it accumulates;
- two Slices become an even Split, also on an axis of odd length;
- a Cast through float32 is skipped, which rounds once where the model rounds twice.
Its rules for Clip, for products between Reshapes and for BatchNorm are left out as well: TensorRT or our own
passes do that work.
"""

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

ROUNDS = 2

# Each only moves, pads or relabels values, or removes a bias of zeros.
EXACT_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.reshape_reshape_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.no_op_dynamic_scatter_nd_rule,
    rules.fuse_pad_into_conv_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_gemm_rule,
)


def simplify(model: ir.Model) -> None:
    passes.InlinePass()(model)
    for _ in range(ROUNDS):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.RewritePass(EXACT_RULES)(model)
        passes.RemoveUnusedNodesPass()(model)
    ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
