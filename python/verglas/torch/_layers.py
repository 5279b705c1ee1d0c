"""Whole linear-attention layers: projection, convolution, delta rule, gated norm and output projection."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from verglas.torch._mixer import State, delta_mixer
from verglas.torch._runtime import Engines


class _DeltaLayer(nn.Module):
    def __init__(self, hidden_size: int, conv_size: int, v_heads: int, value_size: int, **options: Any) -> None:
        """`options` are keywords of `delta_mixer`."""
        super().__init__()
        self._options = options
        self._values = v_heads * value_size
        self._channels = 2 * options["k_heads"] * options["key_size"] + self._values
        gates = v_heads * (1 if options["variant"] == "gated_delta_net" else options["key_size"])
        self.conv_weight = nn.Parameter(torch.empty(self._channels, conv_size))
        self.A_log = nn.Parameter(torch.empty(v_heads))
        self.dt_bias = nn.Parameter(torch.empty(gates))
        self.norm_weight = nn.Parameter(torch.empty(value_size))
        self.out_proj = nn.Linear(self._values, hidden_size, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Rates of decay from 1 to 16, and steps softplus(dt_bias) from 0.001 to 0.1."""
        bound = self.conv_weight.shape[1] ** -0.5
        self.conv_weight.uniform_(-bound, bound)
        self.A_log.uniform_(1, 16).log_()
        self.dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()
        self.norm_weight.fill_(1)

    def _project(self, x: Tensor) -> dict[str, Any]:
        """The projections, by their names in `delta_mixer`."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        *,
        initial_state: State | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, State | None]:
        """Returns the output, of x's shape, and the final state or None.

        Args:
            x: [B,T,hidden_size].
            initial_state: an earlier final state: the convolution's, [N,C,W], and the delta rule's, [N,HV,K,V].
            output_final_state: also return the final state.
            cu_seqlens: [N+1] offsets of packed sequences, with B = 1.
        """
        if x.dim() != 3:
            raise ValueError(f"{type(self).__name__}: x has shape {list(x.shape)}, but it must be [B,T,hidden_size]")
        y, final = delta_mixer(
            **self._project(x),
            conv_weight=self.conv_weight,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            norm_weight=self.norm_weight,
            **self._options,
            initial_state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
        )
        return self.out_proj(y), final


class GatedDeltaNet(_DeltaLayer):
    """The linear-attention layer of Qwen3.5, Qwen3-Next and, with `allow_neg_eigval`, OLMo-Hybrid.

    The rows of `in_proj` give the output gate, q, k, v, beta and the decay gate, in that order.
    """

    def __init__(
        self,
        hidden_size: int,
        num_k_heads: int,
        num_v_heads: int,
        head_k_dim: int = 128,
        head_v_dim: int = 128,
        *,
        conv_size: int = 4,
        eps: float = 1e-6,
        allow_neg_eigval: bool = False,
        engine: Engines = None,
    ) -> None:
        super().__init__(
            hidden_size,
            conv_size,
            num_v_heads,
            head_v_dim,
            variant="gated_delta_net",
            k_heads=num_k_heads,
            key_size=head_k_dim,
            eps=eps,
            allow_neg_eigval=allow_neg_eigval,
            engine=engine,
        )
        self.in_proj = nn.Linear(hidden_size, self._values + self._channels + 2 * num_v_heads, bias=False)

    def _project(self, x: Tensor) -> dict[str, Any]:
        return {"projection": self.in_proj(x)}


class KimiDeltaAttention(_DeltaLayer):
    """The linear-attention layer of Kimi-Linear.

    The rows of `in_proj` give q, k, v and beta, in that order. The output gate and the decay gate have rank `head_dim`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 128,
        *,
        conv_size: int = 4,
        eps: float = 1e-6,
        engine: Engines = None,
    ) -> None:
        super().__init__(
            hidden_size,
            conv_size,
            num_heads,
            head_dim,
            variant="kimi_delta_attention",
            k_heads=num_heads,
            key_size=head_dim,
            eps=eps,
            gate_activation="sigmoid",
            engine=engine,
        )
        self.in_proj = nn.Linear(hidden_size, self._channels + num_heads, bias=False)
        self.gate_proj, self.decay_proj = (
            nn.Sequential(nn.Linear(hidden_size, head_dim, bias=False), nn.Linear(head_dim, self._values, bias=False))
            for _ in range(2)
        )

    def _project(self, x: Tensor) -> dict[str, Any]:
        return {"z": self.gate_proj(x), "projection": self.in_proj(x), "g": self.decay_proj(x)}
