"""Run a JAX program in bfloat16 without editing it and without losing its result."""

from bf16lower._driver.decorator import precision_lower
from bf16lower._driver.policies import get_policy, policy_scope, set_policy
from bf16lower._measure.compare import compare
from bf16lower._measure.tune import tune
from bf16lower._numerics.casts import keep_f32, stochastic_round, to_bf16
from bf16lower._numerics.loss_scale import DynamicLossScale, all_finite
from bf16lower._numerics.losses import linear_cross_entropy, sparse_softmax_cross_entropy
from bf16lower_passes.policy import Policy

__all__ = [
    "DynamicLossScale",
    "Policy",
    "all_finite",
    "compare",
    "get_policy",
    "keep_f32",
    "linear_cross_entropy",
    "policy_scope",
    "precision_lower",
    "set_policy",
    "sparse_softmax_cross_entropy",
    "stochastic_round",
    "to_bf16",
    "tune",
]
