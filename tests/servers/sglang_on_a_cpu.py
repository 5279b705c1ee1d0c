"""Lets SGLang's wheel for GPUs run on a CPU. Each of its processes calls `register`, as it would a plug-in's."""

import contextlib
import importlib
from unittest import mock

import torch
from triton_on_a_cpu import accept_integer_masks


def _without_pinning(make):
    return lambda *arguments, pin_memory=False, **keywords: make(*arguments, **keywords)


def _call(updater, request):
    module, name, arguments = request["call"]
    getattr(importlib.import_module(module), name)(updater.tp_worker.model_runner, *arguments)


def call_in_scheduler(server, function, *arguments):
    """`function(model_runner, *arguments)` in the process that holds the model. Its exception is raised here."""
    server.collective_rpc("save_remote_model", call=(function.__module__, function.__name__, arguments))


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    updater = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    HookRegistry.register(f"{updater}.save_remote_model", _call, HookType.REPLACE)

    accept_integer_masks()
    torch.mm = lambda a, b, out_dtype=None: a.mm(b).to(out_dtype or a.dtype)
    torch.Tensor.pin_memory = lambda x: x
    for name in ("tensor", "empty", "zeros"):
        setattr(torch, name, _without_pinning(getattr(torch, name)))
    has_snapshots = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    HookRegistry.register(has_snapshots, lambda: True, HookType.REPLACE)


@contextlib.contextmanager
def engine(folder, **options):
    from sglang.srt.entrypoints.engine import Engine

    options = {
        "device": "cpu",
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "disable_cuda_graph": True,
        "max_total_tokens": 2048,
        "max_running_requests": 4,
        "max_mamba_cache_size": 32,
    } | options
    server = Engine(model_path=str(folder), **options)
    try:
        yield server
    finally:
        server.shutdown()


@contextlib.contextmanager
def quantization_config(settings):
    """The configuration that SGLang makes of a checkpoint's settings, in a scope where it takes the CPU for an H100."""
    from sglang.srt.layers.quantization import awq, gptq, modelopt_quant
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    classes = {
        "fp8": Fp8Config,
        "mxfp8": Fp8Config,
        "compressed-tensors": CompressedTensorsConfig,
        "gptq": gptq.GPTQMarlinConfig,
        "awq": awq.AWQMarlinConfig,
        "FP8": modelopt_quant.ModelOptFp8Config,
        "NVFP4": modelopt_quant.ModelOptFp4Config,
    }
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.multiple(modelopt_quant, is_cuda=lambda: True, _worker_device_capability=lambda: (9, 0)),
        mock.patch.object(awq.awq, "verify_marlin_supported"),
    ):
        yield settings and classes[settings.get("quant_algo", settings["quant_method"])].from_config(settings)
