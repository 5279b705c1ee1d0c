"""Prepares a model that Transformers has loaded with the compressed-tensors package."""

from typing import Any


def prepare(model: Any) -> None:
    """Do now what that package does at the first call: it dequantises the linear layers, and wraps every `forward`.

    The wrappers move tensors between devices, so on one device they are removed again. Otherwise they stay, and
    `enable` leaves those modules.
    """
    for module in [x for x in model.modules() if "ct_decompress_hook" in vars(x)]:
        module.hf_quantizer.compressor.decompress_model(module)
    wrapped = [x for x in model.modules() if "_original_forward_func" in vars(x)]
    if (
        len({str(device) for x in wrapped for device in (x._parameters.onload_device, x._parameters.offload_device)})
        != 1
    ):
        return
    from compressed_tensors.offload.module import remove_module_offload

    for module in wrapped:
        remove_module_offload(module)
        if module.forward.__func__ is type(module).forward:
            del module.forward
