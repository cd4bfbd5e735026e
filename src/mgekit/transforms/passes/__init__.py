"""The simplifier's peephole rules, and the order in which they are tried.

A rule receives one operator and returns a variable that replaces its output, or None. The rules run
on a graph whose composite operators are already decomposed and whose `dims` hold for every run.

To add a rule, define it with `@declare_rule(...)` in a module of this package and list it below.
"""

import importlib

from mgekit.transforms.passes.pattern_matching import PeepholeRule, create_rule_set, index_rules
from mgekit.transforms.passes.pattern_matching import RewriteScope as RewriteScope

#: Each is `module.function`. For each operator, the first rule that returns a variable applies.
_RULE_NAMES = [
    "activation_rules.fuse_relu",
    "activation_rules.fuse_clip",
    "activation_rules.fuse_prelu",
    "activation_rules.fuse_hard_sigmoid",
    "activation_rules.fuse_hard_swish",
    "activation_rules.fuse_hard_sigmoid_after_bias",
    "activation_rules.fuse_gelu",
    "activation_rules.decompose_exact_hard_activation",
    "affine_rules.eliminate_identity_arithmetic",
    "affine_rules.fold_shift_into_bias",
    "affine_rules.fold_scale_into_weights",
    "view_rules.eliminate_noop_operator",
    "view_rules.merge_consecutive_reshapes",
    "view_rules.eliminate_noop_reshape",
    "view_rules.canonicalize_reshape_target",
    "view_rules.merge_consecutive_transposes",
    "view_rules.sink_transpose",
    "view_rules.sink_reshape",
    "reduction_rules.fuse_softmax",
    "reduction_rules.fuse_reduce_mean",
    "reduction_rules.fuse_global_average_pool",
    "reduction_rules.fuse_layer_norm",
    "reduction_rules.fold_affine_into_layer_norm",
    "matmul_rules.convert_matmul_to_linear",
    "matmul_rules.convert_int8_matmul_to_qdq",
    "matmul_rules.fold_reshapes_into_linear",
    "matmul_rules.fold_reshapes_into_batched_matmul",
]


def _import_rule(qualified_name: str) -> PeepholeRule:
    module_name, _, function_name = qualified_name.partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module_name}"), function_name)


PEEPHOLE_RULES = [_import_rule(name) for name in _RULE_NAMES]
PEEPHOLE_RULE_TABLE = index_rules(create_rule_set(*PEEPHOLE_RULES))
