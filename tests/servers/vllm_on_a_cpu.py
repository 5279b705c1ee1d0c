"""Lets vLLM's wheel for GPUs run on a CPU: its Triton kernels are interpreted, and PyTorch does the rest."""

import contextlib
from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from triton_on_a_cpu import accept_integer_masks
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker import mamba_utils


def _store(key, value, key_cache, value_cache, slots, *_):
    (tokens,), size = torch.where(slots >= 0), key_cache.shape[1]
    places = slots[tokens] // size, slots[tokens] % size
    key_cache[places], value_cache[places] = key[tokens], value[tokens]


def _attend(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    for (start, end), length, blocks in zip(
        pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), block_table, strict=False
    ):
        keys, values = (x[blocks[: -(-length // k.shape[1])]].flatten(0, 1)[:length].transpose(0, 1) for x in (k, v))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = q[start:end].transpose(0, 1)
        out[start:end] = scaled_dot_product_attention(queries, keys, values, mask, scale=softmax_scale).transpose(0, 1)


class _SaysItIsOnAGpu(torch.Tensor):
    is_cuda = True


def _compute_slots(
    context, lengths, *arguments, compute=mamba_utils.MambaSpecDecodeGPUContext.compute_aligned_state_indices
):
    return compute(context, lengths.as_subclass(_SaysItIsOnAGpu), *arguments)


accept_integer_masks()
torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
torch.cuda.get_device_capability = lambda device=None: (9, 0)
mamba_utils.MambaSpecDecodeGPUContext.compute_aligned_state_indices = _compute_slots
# Interpreted, attention would take minutes.
triton_attn.triton_reshape_and_cache_flash, triton_attn.unified_attention = _store, _attend
register_backend(AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.TRITON_ATTN.get_path())


@contextlib.contextmanager
def engine(folder, **options):
    options = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 512,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 8 << 20,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
        "distributed_executor_backend": "uni",
    } | options
    llm = LLM(str(folder), **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
