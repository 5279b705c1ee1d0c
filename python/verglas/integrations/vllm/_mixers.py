"""Methods that override those of vLLM's GDN, KDA and Mamba-2 layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from verglas.integrations._servers import first_of
from verglas.integrations._servers.mixers import (
    CHECKPOINT_ALIGNMENT,
    Pools,
    run_delta_rule,
    run_mamba2,
    why_mixer_is_left,
)
from verglas.integrations.vllm._rows import delta_rule_rows, mamba2_rows


class Mixer:
    """`self` is vLLM's layer too. In a profiling run it computes without pools, so that vLLM counts its workspace."""

    verglas_metadata: Callable[[], Any]
    """Gives the layer's attention metadata for the current step."""
    verglas_channels_first: bool
    """The convolution's pool is `[slots,C,L]`, and not `[slots,L,C]`."""
    verglas_batch_invariant: bool

    def why_left(self: Any) -> str | None:
        raise NotImplementedError

    def take_over(self: Any) -> None:
        """Called once vLLM has built the layer."""

    def get_cache_checkpoint_alignment(self) -> int:
        return CHECKPOINT_ALIGNMENT

    def _why_left(self: Any, activation: str, key_size: int, value_size: int) -> str | None:
        if self.cache_config.use_replayssm or self.cache_config.use_kda_recoverssm:
            return "ReplaySSM and RecoverSSM keep states in a form of their own"
        return why_mixer_is_left(activation, key_size, value_size, *self.get_state_dtype())

    def _step(self: Any) -> tuple[Any, Pools | tuple[()]]:
        metadata = self.verglas_metadata()
        if metadata is None:
            return None, ()
        conv_pool, pool = self.kv_cache
        return metadata, (conv_pool if self.verglas_channels_first else conv_pool.mT, pool)

    def _delta_rule(self: Any, **arguments: Any) -> None:
        metadata, pools = self._step()
        arguments |= {"conv_weight": self.conv1d.weight, "conv_bias": self.conv1d.bias}
        arguments |= {"A_log": self.A_log, "dt_bias": self.dt_bias, "batch_invariant": self.verglas_batch_invariant}
        run_delta_rule(delta_rule_rows(metadata), pools, **arguments)


class GatedDeltaNet(Mixer):
    def why_left(self: Any) -> str | None:
        why: str | None = self._why_left(self.activation, self.head_k_dim, self.head_v_dim)
        return why

    def take_over(self: Any) -> None:
        self._forward_method = self.forward_cuda  # The only one that calls the methods below.
        self.enable_fused_gdn_spec_decode = not self.gqa_interleaved_layout  # It then hands over the norm too.
        self.requires_grid_checkpoint_alignment = False  # The layer sets it for FlashInfer's prefill.

    def _forward_core(self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, **norm: Any) -> None:
        heads = {"k_heads": self.num_k_heads // self.tp_size, "key_size": self.head_k_dim}
        self._delta_rule(
            qkv=mixed_qkv, beta=b, g=a, out=core_attn_out, allow_neg_eigval=self.beta_scale == 2, **heads, **norm
        )

    def _forward_core_fused_norm_packed(self: Any, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        qkv, z = mixed_qkvz.tensor_split([self.conv_dim // self.tp_size], 1)
        norm = {"norm_weight": self.norm.weight, "eps": self.norm.eps, "gate_activation": self.norm.activation}
        self._forward_core(qkv, *self.split_ba(ba), core_attn_out, z=z, **norm)


class KimiDeltaAttention(Mixer):
    def why_left(self: Any) -> str | None:
        why: str | None = self._why_left("silu", self.head_dim, self.head_dim)
        return why

    def _forward(self: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        norm = {"z": g2, "norm_weight": self.o_norm.weight, "eps": self.o_norm.eps, "gate_activation": "sigmoid"}
        heads = {"k_heads": self.local_num_heads, "key_size": self.head_dim}
        gate = {"g": g1[0], "variant": "kimi_delta_attention", "lower_bound": self.gate_lower_bound}
        self._delta_rule(qkv=mixed_qkv, beta=beta[0], out=core_attn_out[0], **gate, **heads, **norm)


class Mamba2(Mixer):
    def why_left(self: Any) -> str | None:
        rounding = {"it does not round states stochastically": self.mamba_config.enable_stochastic_rounding}
        return first_of(rounding) or self._why_left(self.activation, self.ssm_state_size, self.head_dim)

    def conv_ssm_forward(self: Any, projected_states: Tensor, output: Tensor) -> None:
        metadata, pools = self._step()
        for rows in mamba2_rows(metadata):
            y = run_mamba2(self, rows, pools, projected_states, batch_invariant=self.verglas_batch_invariant)
            output[rows.tokens] = y
