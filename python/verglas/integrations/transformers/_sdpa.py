"""PyTorch's attention on packed samples, through its own flash kernel for variable lengths.

With a block-diagonal mask it would compute all T x T scores of a row, and plan cuDNN's kernel for each new T.
"""

from typing import Any

from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import pad, scaled_dot_product_attention

from verglas.integrations.transformers._samples import Samples
from verglas.torch._operator import autocast
from verglas.torch._private import varlen_attention


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: "SampleMask", dropout_p: float = 0.0, **options: Any
) -> Tensor:
    """The operands are [B,heads,T,size]."""
    samples, (q, k, v) = attn_mask.samples, map(autocast, (query, key, value))
    if q.is_cuda and q.shape[3] % 8 == 0 and v.shape[3] <= q.shape[3]:
        # The kernel has one head size, and latent attention's values are shorter than its keys.
        wide = pad(v, (0, q.shape[3] - v.shape[3])) if v.shape[3] < q.shape[3] else v
        if cuda.can_use_flash_attention(cuda.SDPAParams(q, k, wide, None, dropout_p, True, False)):
            q, k, wide = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, wide))
            offsets = samples.offsets.to(q.device)
            o = varlen_attention(q, k, wide, offsets, samples.longest, dropout_p, options.get("scale"))
            return o.view(*samples.ids.shape, *o.shape[1:]).transpose(1, 2)[..., : v.shape[3]]
    ids = samples.ids.to(q.device)
    return scaled_dot_product_attention(
        q, k, v, (ids[:, None, :, None] == ids[:, None, None]).tril(), dropout_p, **options
    )


class SampleMask:
    """Stands for the causal block-diagonal mask. As `attn_mask` it takes over the call, like PyTorch's `CausalBias`."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return _attend(*arguments, **(keywords or {})) if function is scaled_dot_product_attention else NotImplemented
