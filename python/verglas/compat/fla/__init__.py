"""The functions of Flash Linear Attention (FLA), under its names and signatures. FLA need not be installed.

Arguments that only tune FLA's kernels are accepted and have no effect. One that would change the result and is not
supported raises `NotImplementedError`, and a keyword that FLA does not know raises `TypeError`.
"""

from verglas.compat.fla._backend import register
from verglas.compat.fla._conv import causal_conv1d, causal_conv1d_update
from verglas.compat.fla._delta_rule import (
    chunk_gated_delta_product,
    chunk_gated_delta_rule,
    chunk_gdn2,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn2,
    fused_recurrent_kda,
)

# FLA exports these two under both names.
chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_kda",
    "register",
]
