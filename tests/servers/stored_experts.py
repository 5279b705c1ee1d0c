"""A layer of experts in each stored layout, with the `quantization_config` that a checkpoint would have."""

import torch
from stored_formats import LAYOUTS, fp8

EXPERTS, HIDDEN, INNER = 4, 256, 128
# How the layer is split, and over how many ranks.
SPLITS = {"whole": 1, "tensor": 2, "expert": 2}
_INTEGERS = {"bits": 4, "group_size": 32}
_SETTINGS = {
    "fp8 blocks": {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "modelopt": {"quant_algo": "NVFP4", "group_size": 16, "ignore": []},
    "gptq": _INTEGERS | {"desc_act": False, "sym": True},
    "awq": _INTEGERS | {"zero_point": True, "version": "gemm"},
}


def _fp8_tensor(w):
    tensors, values = fp8(w, None, None)
    return {"weight": tensors["weight"], "weight_scale": tensors["weight_scale_inv"].squeeze()}, values


_WRITERS = {name: x for name, x in LAYOUTS.items() if name != "fp8 small blocks"} | {
    "fp8 tensors": ("fp8", _fp8_tensor),
    "modelopt fp8": ("modelopt", _fp8_tensor),
    "mxfp8": ("mxfp8", LAYOUTS["MXFP8"][1]),
    "float": (None, lambda w: ({"weight": w}, w)),
}
_SETTINGS |= {"fp8 tensors": {"activation_scheme": "dynamic"}, "modelopt fp8": {"quant_algo": "FP8", "ignore": []}}
_SETTINGS["mxfp8"] = {"activation_scheme": "dynamic", "weight_block_size": [1, 32]}
NAMES = list(_WRITERS)


def config_of(layout):
    method, write = _WRITERS[layout]
    if method != "compressed-tensors":
        return method and {"quant_method": method, **_SETTINGS[layout]}
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme

    changes = dict(write.keywords)
    scheme = preset_name_to_scheme(changes.pop("preset"), ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    groups = {"group_0": scheme.model_dump(mode="json", exclude={"format"})}
    packing = infer_module_format(torch.nn.Linear, scheme).value
    return {"quant_method": method, "config_groups": groups, "format": packing, "ignore": []}


class Stored:
    """`tensors` has an entry for each expert, projection and part."""

    def __init__(self, layout, seed=0):
        torch.manual_seed(seed)
        self.tensors, self._values = {}, {}
        shapes = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
        for e in range(EXPERTS):
            for name, shape in shapes.items():
                # Each projection has a magnitude of its own, so that a swap of two constants shows.
                tensors, self._values[e, name] = _WRITERS[layout][1](torch.randn(shape) * (0.5 + torch.rand(())) / 16)
                self.tensors |= {(e, name, part): x for part, x in tensors.items()}

    def assert_computed_by(self, run, *, scale=1.0, bound=0.01):
        """`run(x, ids, weights)`. The last token is padding."""
        x, (weights, ids) = torch.randn(9, HIDDEN).bfloat16(), torch.rand(9, EXPERTS).topk(2)
        ids[-1] = -1
        expected = torch.zeros(x.shape)
        for e in range(EXPERTS):
            gate, up, down = (self._values[e, name] for name in ("gate_proj", "up_proj", "down_proj"))
            y = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
            expected += scale * (weights * (ids == e)).sum(1, keepdim=True) * y
        assert (run(x, ids.int(), weights) - expected).norm() < bound * expected.norm()


def bound_of(layout):
    """With FP8 blocks of 128 the activations are quantised too. A row of `down_proj` is one."""
    return 0.08 if layout in ("fp8 blocks", "FP8_DYNAMIC") else 0.01
