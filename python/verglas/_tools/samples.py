"""A small call of every op, on CPU tensors, with the head sizes and layouts that models use."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import verglas
from verglas.torch._private import version_of
from verglas.torch._runtime import dtype_name, run_op

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FORMATS = ("nvfp4", "nvfp4_e5m3", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_block", "int4")
_TOKENS, _HEAD, _WIDTH = 150, 128, 256
_RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)


class Sample(NamedTuple):
    op: str
    kind: str
    inputs: Mapping[str, Tensor]
    options: Mapping[str, Hashable] = {}
    separates_experts: bool = False
    """Pass the experts of `w` by their addresses. Some then lie below the one that stands for all, and some above."""

    @property
    def label(self) -> str:
        return f"{self.op}, {self.kind}" if self.kind else self.op

    def _operands(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not self.separates_experts:
            return inputs
        w = inputs["w"]
        addresses = torch.tensor([expert.data_ptr() for expert in w], device=w.device)
        return {**inputs, "w": w[len(w) // 2], "w_pointers": addresses}

    def run(self, engine: str | None, device: str = "cpu") -> dict[str, Tensor]:
        """The outputs, and the inputs that are updated in place."""
        # As bytes, since PyTorch 2.8 cannot copy 4-bit tensors.
        inputs = {name: x.view(torch.uint8).to(device, copy=True).view(x.dtype) for name, x in self.inputs.items()}
        versions = {name: version_of(x) for name, x in inputs.items()}
        outputs = run_op(self.op, self._operands(inputs), self.options, engine)
        return outputs | {name: x for name, x in inputs.items() if version_of(x) != versions[name]}

    def graph(self, device: verglas.DeviceInfo) -> verglas.Graph:
        graph = verglas.Graph()
        specs = {
            name: verglas.TensorSpec(dtype_name(x.dtype), x.shape, x.stride(), device=device.device)
            for name, x in self._operands(self.inputs).items()
        }
        values = {name: graph.input(name, spec) for name, spec in specs.items()}
        for name, value in graph.add(self.op, **values, **self.options).items():
            graph.output(f"result {name}", value)
        return graph

    def engines_used(self, engines: list[str], device: verglas.DeviceInfo) -> set[str]:
        """Which of `engines` the planner takes. Empty if they are not enough."""
        plans = self.graph(device).candidates(1, engines=engines, device=device)
        return {step.engine for plan in plans for step in plan.steps}


class _Samples:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)
        self.packing = {"cu_seqlens": torch.tensor([0, 1, 70, _TOKENS])}
        self.experts = {"offsets": torch.tensor([37, 37, 140])}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def weight(self, *shape: int) -> Tensor:
        return self.normal(*shape).mul_(shape[-1] ** -0.5)

    def with_backward(self, forward: Sample, gradient: str = "d_y", of: str = "y") -> Iterator[Sample]:
        yield forward
        d_y = self.normal(*forward.run("cpu")[of].shape)
        yield forward._replace(op=f"{forward.op}_backward", inputs={**forward.inputs, gradient: d_y})

    def convolutions(self) -> Iterator[Sample]:
        conv = {"x": self.normal(1, _TOKENS, _WIDTH), "weight": self.weight(_WIDTH, 4), "bias": self.normal(_WIDTH)}
        yield from self.with_backward(Sample("causal_conv1d", "", conv | self.packing, {"activation": "silu"}))
        step = {"x": self.normal(3, 1, _WIDTH), "state_pool": self.normal(3, _WIDTH, 3)}
        yield Sample("causal_conv1d", "decode", conv | step)
        filters = {
            "weights_proj": self.weight(48, 3),
            "weights_mixer": self.weight(16, 7),
            "skip_bias": self.normal(16),
        }
        yield from self.with_backward(Sample("b2b_causal_conv1d", "", {"x": self.normal(2, 48, _TOKENS), **filters}))
        norm = {"x": self.normal(_TOKENS, _HEAD), "weight": self.normal(_HEAD), "gate": self.normal(_TOKENS, _HEAD)}
        yield from self.with_backward(Sample("rms_norm", "", norm))

    def rule_inputs(self, variant: str, *tokens: int) -> dict[str, Tensor]:
        rows = (tokens[0], 2 * tokens[1]) if variant == "gated_delta_product" else tokens
        channels = (_HEAD,) if variant in ("kimi_delta_attention", "gated_delta_net_v2") else ()
        x = {"q": self.normal(*tokens, 2, _HEAD), "k": self.normal(*rows, 2, _HEAD), "v": self.normal(*rows, 4, _HEAD)}
        x |= {"g": self.normal(*tokens, 4, *channels), "dt_bias": self.normal(4, *channels).float() - 3}
        if variant == "gated_delta_net_v2":
            return x | {name: self.normal(*rows, 4, _HEAD) for name in "bw"}
        return x | {"beta": self.normal(*rows, 4)}

    def delta_rules(self) -> Iterator[Sample]:
        for variant in ("gated_delta_net", "kimi_delta_attention", "gated_delta_net_v2", "gated_delta_product"):
            options = {"variant": variant, "num_householder": 1 + (variant == "gated_delta_product"), **_RAW}
            inputs = self.rule_inputs(variant, 1, _TOKENS) | self.packing
            yield from self.with_backward(Sample("delta_rule", variant, inputs, options), "d_o", "o")
        inputs = self.rule_inputs("gated_delta_net", 1, _TOKENS)
        yield Sample("delta_rule_summary", "", inputs, _RAW)
        yield Sample("delta_rule_summary_backward", "", inputs | {"d_o": inputs["v"]}, _RAW)
        pool = {"state_pool": self.normal(5, 4, _HEAD, _HEAD).float(), "state_indices": torch.tensor([4, 0, 2])}
        yield Sample("delta_rule", "decode", self.rule_inputs("gated_delta_net", 3, 1) | pool, _RAW)
        drafts = {"draft_states": torch.zeros(1, 2, 4, _HEAD, _HEAD), "draft_indices": torch.tensor([0, -1, -1])}
        mixed = {"checkpoint_offsets": torch.tensor([0, 64, 0]), "checkpoint_indices": torch.tensor([-1, 1, -1])}
        yield Sample("delta_rule", "mixed batch", inputs | self.packing | pool | drafts | mixed, _RAW)

    def mamba2_inputs(self, *tokens: int) -> dict[str, Tensor]:
        steps = {"dt": self.normal(*tokens, 4), "A": -self.normal(4).float().abs(), "dt_bias": self.normal(4) - 3}
        return steps | {"x": self.normal(*tokens, 4, 64)} | {name: self.normal(*tokens, 2, _HEAD) for name in "BC"}

    def mamba2(self) -> Iterator[Sample]:
        inputs, options = self.mamba2_inputs(1, _TOKENS) | self.packing, {"dt_softplus": True}
        yield from self.with_backward(Sample("mamba2", "", inputs | {"D": self.normal(4)}, options))
        x, B, C = (inputs.pop(name) for name in ("x", "B", "C"))
        yield Sample("mamba2_summary", "", inputs | {"x": x, "B": B}, options)
        yield Sample("mamba2_summary_backward", "", inputs | {"d_y": x, "C": C}, options)
        pool = {"state_pool": self.normal(5, 4, 64, _HEAD).float(), "state_indices": torch.tensor([4, 0, 2])}
        yield Sample("mamba2", "decode", self.mamba2_inputs(3, 1) | pool, options)
        layer = {"A": inputs["A"].repeat(2), "conv_weight": self.weight(768, 4), "norm_weight": self.normal(512)}
        layer["projection"] = self.normal(1, _TOKENS, 512 + 768 + 8)
        yield from self.with_saved(Sample("mamba2_mixer", "", layer | self.packing, {"recompute": True}))

    @staticmethod
    def with_saved(forward: Sample) -> Iterator[Sample]:
        forward = forward._replace(options={**forward.options, "output_saved": True})
        saved = forward.run("cpu")
        yield forward
        yield forward._replace(op=f"{forward.op}_backward", inputs={"d_y": saved.pop("y"), **forward.inputs, **saved})

    def layers(self) -> Iterator[Sample]:
        heads, channels, options = 8, 10 * _HEAD, {"k_heads": 1}
        rows = heads * (_HEAD + 2) + channels
        parameters = {
            "conv_weight": self.weight(channels, 4),
            "A_log": self.normal(heads),
            "dt_bias": self.normal(heads) - 3,
            "norm_weight": self.normal(_HEAD),
        }
        inputs = parameters | self.packing
        mixer = Sample("delta_mixer", "", inputs | {"projection": self.normal(1, _TOKENS, rows)}, options)
        yield from self.with_saved(mixer)
        step = {"projection": self.normal(3, 1, rows), "state_indices": torch.tensor([3, 0, 2])}
        pools = {"conv_pool": self.normal(4, channels, 3), "state_pool": self.normal(4, heads, _HEAD, _HEAD).float()}
        yield Sample("delta_mixer", "decode", parameters | step | pools, options)
        weights = {"in_proj": self.weight(rows, 64), "out_proj": self.weight(64, heads * _HEAD)}
        yield from self.with_saved(
            Sample("delta_layer", "", inputs | weights | {"x": self.normal(_TOKENS, 64)}, options)
        )

    def matmuls(self) -> Iterator[Sample]:
        x, w = self.normal(_TOKENS, _WIDTH), self.weight(3, _HEAD, _WIDTH)
        yield Sample("matmul", "", {"x": x, "w": w[0]})
        yield Sample("grouped_matmul", "", {"x": x, "w": w, **self.experts})
        yield Sample("grouped_matmul", "separate experts", {"x": x, "w": w, **self.experts}, separates_experts=True)
        yield Sample("grouped_matmul_wgrad", "", {"dy": self.normal(_TOKENS, _HEAD), "x": x, **self.experts})
        yield from self.matmul_gradients(x, w)
        yield from self.with_backward(Sample("glu", "", {"c": x, "prob": self.normal(_TOKENS)}))
        signs = {"signs": self.normal(16)}
        yield Sample("hadamard", "", {"x": x})
        yield Sample("hadamard_backward", "", {"d_y": x, **signs})
        yield Sample("flip_signs", "", {"x": x, **signs})
        fused = {"x": x, "w": w, "prob": self.normal(_TOKENS), **signs, **self.experts}
        epilogue = {"activation": "swiglu", "hadamard": 16}
        forward = Sample("fused_matmul", "", fused, epilogue | {"output_c": True})
        saved = forward.run("cpu")
        yield forward
        yield Sample("fused_matmul_backward", "", fused | {"d_y": saved["y"], "c": saved["c"]}, epilogue)
        yield Sample("amax", "", {"x": x, **self.experts})
        for format in FORMATS:
            options = {"format": format, "out_dtype": dtype_name(self.dtype)}
            quantize, of_weights = (Sample("quantize", format, {"x": t}, {"format": format}) for t in (x, w))
            parts = {"x": quantize.run("cpu"), "w": of_weights.run("cpu")}
            yield quantize
            yield Sample("dequantize", format, parts["x"], options)
            operands = {f"{t}_{name}".removesuffix("_data"): part for t in parts for name, part in parts[t].items()}
            formats = {"x_format": format, "w_format": format, "out_dtype": options["out_dtype"]}
            if format == "int4":  # It is a format for weights.
                operands = {"x": x} | {name: part for name, part in operands.items() if name.startswith("w")}
                del formats["x_format"]
            yield Sample("grouped_matmul", format, operands | self.experts, formats)

    def matmul_gradients(self, x: Tensor, w: Tensor) -> Iterator[Sample]:
        shared = {"d_y": self.normal(_TOKENS, _HEAD), "x": x, **self.experts}
        factors = {"prob": self.normal(_TOKENS), "alpha": self.normal(3), "bias": self.normal(3, _HEAD)}
        asked = {f"output_d_{name}": True for name in factors}
        yield Sample("grouped_matmul_backward", "", shared | factors | {"w": w}, asked)
        for format in ("mxfp8", "fp8_block"):
            formats = {"dgrad_format": format, "wgrad_format": format}
            yield Sample("grouped_matmul_backward", format, shared | {"w": w}, formats)
        yield Sample("matmul_factors_backward", "", shared | factors | {"dgrad": self.normal(*x.shape)}, asked)
        yield Sample("normalize_prob", "", {"prob": factors["prob"], "alpha": factors["alpha"], **self.experts})

    def mixtures(self) -> Iterator[Sample]:
        indices = torch.randint(4, (_TOKENS, 2), generator=self.generator)
        choices = {"topk_indices": indices, "topk_weights": self.normal(_TOKENS, 2)}
        route = Sample("route", "", choices, {"experts": 3})
        rows = route.run("cpu")["rows"]
        yield route
        yield Sample("route_backward", "", {"d_prob": self.normal(2 * _TOKENS), "rows": rows})
        yield Sample("combine", "", {"x": self.normal(2 * _TOKENS, _WIDTH), "rows": rows})
        x, c = self.normal(_TOKENS, _WIDTH), self.normal(2 * _TOKENS, 2 * _HEAD)
        up, down = {"gate_up": self.weight(3, 2 * _HEAD, _WIDTH)}, {"down": self.weight(3, _WIDTH, _HEAD)}
        yield Sample("scale_rows", "", {"x": x, "scale": self.normal(_TOKENS), "other": self.normal(_TOKENS, _WIDTH)})
        yield Sample("moe", "", {"x": x, **choices, **up, **down})
        yield Sample("moe_down_backward", "", {"d_y": x, "c": c, **choices, **down}, {"output_d_down": True})
        yield Sample(
            "moe_up_backward", "", {"d_c": c, "x": x, "topk_indices": indices, **up}, {"output_d_gate_up": True}
        )


def samples(dtype: torch.dtype) -> list[Sample]:
    """The same labels in the same order for every dtype."""
    s = _Samples(dtype)
    found = [*s.convolutions(), *s.delta_rules(), *s.mamba2(), *s.layers(), *s.matmuls(), *s.mixtures()]
    return sorted(found, key=lambda sample: sample.op)
