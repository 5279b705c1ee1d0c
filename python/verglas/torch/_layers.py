"""Whole linear-attention layers: projection, convolution, delta rule, gated norm and output projection."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from verglas.torch._mixer import State, delta_mixer
from verglas.torch._runtime import Engines

Device = torch.device | str | int | None

# What the layers call the things that the errors of their ops name.
_NAMES = {
    "projection": "x",
    "initial_state(?= has| is on)": "initial_state[1]",
    "conv_state": "initial_state[0]",
    "weight's width W": "conv_size",
}


def _without_padding(mask: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """An order of the tokens of all rows that has the padding last, and the sequences' offsets in that order."""
    order = mask.flatten().to(torch.uint8).argsort(descending=True, stable=True)
    if cu_seqlens is None:
        return order, nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    before = nn.functional.pad(mask.flatten().cumsum(0), (1, 0))
    inside = cu_seqlens.clamp(0, mask.numel())
    # An offset that is out of range stays so, for the op to refuse.
    return order, torch.where(inside == cu_seqlens, before[inside], cu_seqlens)


class _DeltaLayer(nn.Module):
    _size_names: tuple[str, str]
    """The constructor's names for K and V."""

    def __init__(
        self, hidden_size: int, conv_size: int, v_heads: int, value_size: int, placement: dict[str, Any], **options: Any
    ) -> None:
        """`placement` has the device and the dtype. `options` are keywords of `delta_mixer`."""
        super().__init__()
        self._hidden_size, self._options = hidden_size, options
        self._values = v_heads * value_size
        self._channels = 2 * options["k_heads"] * options["key_size"] + self._values
        gates = v_heads * (1 if options["variant"] == "gated_delta_net" else options["key_size"])
        self.conv_weight = nn.Parameter(torch.empty(self._channels, conv_size, **placement))
        self.A_log = nn.Parameter(torch.empty(v_heads, **placement))
        self.dt_bias = nn.Parameter(torch.empty(gates, **placement))
        self.norm_weight = nn.Parameter(torch.empty(value_size, **placement))
        self.out_proj = nn.Linear(self._values, hidden_size, bias=False, **placement)
        self.reset_parameters()

    def _require_positive(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{type(self).__name__}: {name} is {size}, but it must be at least 1")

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

    def _in_own_terms(self, error: Exception) -> Exception:
        """An op's error, with the names of the layer and its arguments."""
        message = re.sub(r"^\w+: ", "", str(error))
        sizes = dict(zip(("key_size", "the size of a value head"), self._size_names, strict=True))
        for name, own in (_NAMES | sizes).items():
            message = re.sub(rf"\b{name}\b", own, message)
        return type(error)(f"{type(self).__name__}: {message}")

    def _check_shapes(self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> None:
        name, hidden_size = type(self).__name__, self._hidden_size
        if x.dim() != 3 or x.shape[2] != hidden_size:
            raise ValueError(f"{name}: x has shape {list(x.shape)}, but it must be [B,T,hidden_size = {hidden_size}]")
        if mask is not None and mask.shape != x.shape[:2]:
            raise ValueError(f"{name}: attention_mask has shape {list(mask.shape)}, but x's [B,T] is {[*x.shape[:2]]}")
        if cu_seqlens is not None and len(x) != 1:
            raise ValueError(f"{name}: x has batch size {len(x)}, but with cu_seqlens it must be 1")

    def _attend(self, x: Tensor, **keywords: Any) -> tuple[Tensor, State | None]:
        parameters = {name: getattr(self, name) for name in ("conv_weight", "A_log", "dt_bias", "norm_weight")}
        projections = self._project(x)
        try:
            y, final = delta_mixer(**projections, **parameters, **self._options, **keywords)
        except (TypeError, ValueError) as error:
            raise self._in_own_terms(error) from None
        return self.out_proj(y), final

    def forward(
        self,
        x: Tensor,
        *,
        attention_mask: Tensor | None = None,
        initial_state: State | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, State | None]:
        """Returns the output, of x's shape, and the final state or None.

        Args:
            x: [B,T,hidden_size].
            attention_mask: [B,T], with 0 or False for padding. Padding may lie anywhere. Its output is zero, and the
                other results are those of the sequences without it.
            initial_state: an earlier final state: the convolution's, [N,C,W], and the delta rule's, [N,HV,K,V].
            output_final_state: also return the final state.
            cu_seqlens: [N+1] offsets of packed sequences, with B = 1.
        """
        self._check_shapes(x, attention_mask, cu_seqlens)
        states = {"initial_state": initial_state, "output_final_state": output_final_state}
        if attention_mask is None:
            return self._attend(x, cu_seqlens=cu_seqlens, **states)
        mask = attention_mask.bool()
        order, offsets = _without_padding(mask, cu_seqlens)
        packed = x.masked_fill(~mask[..., None], 0).flatten(0, 1).index_select(0, order)
        y, final = self._attend(packed[None], cu_seqlens=offsets, **states)
        return y[0].index_select(0, order.argsort()).view(x.shape), final


class GatedDeltaNet(_DeltaLayer):
    """The linear-attention layer of Qwen3.5, Qwen3-Next and, with `allow_neg_eigval`, OLMo-Hybrid.

    The rows of `in_proj` give the output gate, q, k, v, beta and the decay gate, in that order.
    """

    _size_names = ("head_k_dim", "head_v_dim")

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
        recompute: bool = False,
        engine: Engines = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self._require_positive(
            num_k_heads=num_k_heads, num_v_heads=num_v_heads, head_k_dim=head_k_dim, head_v_dim=head_v_dim
        )
        if num_v_heads % num_k_heads != 0:
            problem = f"num_v_heads is {num_v_heads}, but it must be a multiple of num_k_heads, {num_k_heads}"
            raise ValueError(f"{type(self).__name__}: {problem}")
        super().__init__(
            hidden_size,
            conv_size,
            num_v_heads,
            head_v_dim,
            placement,
            variant="gated_delta_net",
            k_heads=num_k_heads,
            key_size=head_k_dim,
            eps=eps,
            allow_neg_eigval=allow_neg_eigval,
            recompute=recompute,
            engine=engine,
        )
        self.in_proj = nn.Linear(hidden_size, self._values + self._channels + 2 * num_v_heads, bias=False, **placement)

    def _project(self, x: Tensor) -> dict[str, Any]:
        return {"projection": self.in_proj(x)}


class KimiDeltaAttention(_DeltaLayer):
    """The linear-attention layer of Kimi-Linear.

    The rows of `in_proj` give q, k, v and beta, in that order. The output gate and the decay gate have rank `head_dim`.
    """

    _size_names = ("head_dim", "head_dim")

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 128,
        *,
        conv_size: int = 4,
        eps: float = 1e-6,
        recompute: bool = False,
        engine: Engines = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self._require_positive(num_heads=num_heads, head_dim=head_dim)
        super().__init__(
            hidden_size,
            conv_size,
            num_heads,
            head_dim,
            placement,
            variant="kimi_delta_attention",
            k_heads=num_heads,
            key_size=head_dim,
            eps=eps,
            gate_activation="sigmoid",
            recompute=recompute,
            engine=engine,
        )
        self.in_proj = nn.Linear(hidden_size, self._channels + num_heads, bias=False, **placement)
        self.gate_proj, self.decay_proj = (
            nn.Sequential(
                nn.Linear(hidden_size, head_dim, bias=False, **placement),
                nn.Linear(head_dim, self._values, bias=False, **placement),
            )
            for _ in range(2)
        )

    def _project(self, x: Tensor) -> dict[str, Any]:
        return {"z": self.gate_proj(x), "projection": self.in_proj(x), "g": self.decay_proj(x)}
