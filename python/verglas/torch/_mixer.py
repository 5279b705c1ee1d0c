"""What lies between a delta-rule layer's projections: convolution -> delta rule -> gated norm, as one operator.

Each op reads its channels of the projections in place, and backward writes their gradients in place.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas import _core
from verglas.torch._fast_path import fast_path
from verglas.torch._library import define, gradients_by_input, refuse_second_derivative
from verglas.torch._mixer_layout import Config, Field, find_fields, find_runs, part_of, within
from verglas.torch._runtime import run_graph, run_op


class Parameters(NamedTuple):
    conv_weight: Tensor
    conv_bias: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor


def _delta_options(config: Config) -> dict[str, Hashable]:
    in_kernel = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    return {"variant": config.variant, "allow_neg_eigval": config.allow_neg_eigval, **in_kernel}


def _norm_options(config: Config) -> dict[str, Hashable]:
    return {"eps": config.eps, "gate_activation": config.gate_activation}


def _build(
    graph: _core.Graph,
    values: Mapping[str, _core.Value],
    config: Config,
    keep_states: bool = False,
    for_backward: bool = False,
    state_role: str = "initial_state",
) -> dict[str, _core.Value]:
    def view(value: _core.Value, field: Field) -> _core.Value:
        spec = graph.spec(value)
        step = spec.strides[2]
        inner = (field.shape[1] * step, step) if len(field.shape) == 2 else (step,)
        return graph.view(value, (*spec.shape[:2], *field.shape), (*spec.strides[:2], *inner), field.start * step)

    def of_channels(name: str, axis: int, channels: slice) -> _core.Value:
        spec = graph.spec(values[name])
        shape = (*spec.shape[:axis], channels.stop - channels.start, *spec.shape[axis + 1 :])
        return graph.view(values[name], shape, spec.strides, channels.start * spec.strides[axis])

    projections = [value for name, value in values.items() if name.startswith("projection")]
    fields = find_fields(config, [graph.spec(value).shape[2] for value in projections])
    x = {name: view(projections[fields[name].tensor], fields[name]) for name in ("z", "beta", "g")}
    packing = {name: value for name, value in values.items() if name == "cu_seqlens"}
    outputs: dict[str, _core.Value] = {}
    for number, run in enumerate(find_runs(fields)):
        given = {"weight": ("conv_weight", 0), "bias": ("conv_bias", 0), state_role: ("conv_state", 1)}
        conv = graph.add(
            "causal_conv1d",
            x=view(projections[run.field.tensor], run.field),
            **{role: of_channels(name, axis, run.channels) for role, (name, axis) in given.items() if name in values},
            **packing,
            activation="silu",
            output_final_state=keep_states,
            state_length=graph.spec(values["conv_weight"]).shape[1],
        )
        x |= {name: view(conv["y"], within(run, fields[name])) for name in run.names}
        outputs |= {f"convolved{number}": conv["y"]} if for_backward else {}
        outputs |= {f"conv_state{number}": conv["final_state"]} if keep_states else {}

    z = x.pop("z")
    given_to_delta = {"A_log": "A_log", "dt_bias": "dt_bias", state_role: "initial_state"}
    x |= {role: values[name] for role, name in given_to_delta.items() if name in values}
    delta = graph.add("delta_rule", **x, **packing, **_delta_options(config), output_final_state=keep_states)
    outputs |= {name: value for name, value in delta.items() if name != "o" or for_backward}
    norm = graph.add("rms_norm", x=delta["o"], weight=values["norm_weight"], gate=z, **_norm_options(config))
    return outputs | {"y": norm["y"]}


class _Arguments(NamedTuple):
    """What the operators take, after their own arguments."""

    projections: Sequence[Tensor]
    parameters: Parameters
    conv_state: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    config: Config

    @classmethod
    def unpack(cls, flat: Sequence[Any]) -> "_Arguments":
        return cls(flat[0], Parameters(*flat[1:6]), flat[6], flat[7], flat[8], Config(*flat[9:]))

    def fields(self) -> dict[str, Field]:
        return find_fields(self.config, [x.shape[2] for x in self.projections])

    def inputs(self) -> dict[str, Tensor | None]:
        """Those of the forward graph."""
        weight = self.parameters.conv_weight
        shape = (find_runs(self.fields())[-1].channels.stop, weight.shape[-1])
        for name, x in (("conv_weight", weight), ("conv_state", self.conv_state)):
            if x is not None and x.shape[-2:] != shape:
                problem = f"{name} has shape {list(x.shape)}, but it must end in {list(shape)}"
                raise ValueError(f"{self.config.variant}: {problem}")
        others = {"conv_state": self.conv_state, "initial_state": self.initial_state, "cu_seqlens": self.cu_seqlens}
        return {f"projection{i}": x for i, x in enumerate(self.projections)} | self.parameters._asdict() | others

    def empty_conv_state(self) -> Tensor:
        x = self.projections[0] if self.conv_state is None else self.conv_state
        sequences = self.projections[0].shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return x.new_empty(sequences, *self.parameters.conv_weight.shape)

    def empty_gradients(self) -> list[Tensor]:
        tensors = (*self.projections, *self.parameters, self.conv_state, self.initial_state)
        return [x.new_empty(x.shape) for x in tensors if x is not None]


def _delta_mixer(keep_states: bool, for_backward: bool, *flat: Any) -> list[Tensor]:
    """y; with `keep_states` both states; with `for_backward` the delta rule's output and the convolutions'."""
    a = _Arguments.unpack(flat)
    inputs, runs = a.inputs(), find_runs(a.fields())
    # Several convolutions write the parts of one state.
    joined = a.empty_conv_state() if keep_states and len(runs) > 1 else None
    into = {} if joined is None else {f"conv_state{i}": joined[:, run.channels] for i, run in enumerate(runs)}
    options = {"config": a.config, "keep_states": keep_states, "for_backward": for_backward}
    outputs = run_graph(_build, inputs, options, a.config.engine, into)
    states = [outputs["conv_state0"] if joined is None else joined, outputs["final_state"]] if keep_states else []
    saved = ["o", *(f"convolved{i}" for i in range(len(runs)))] if for_backward else []
    return [outputs["y"], *states, *(outputs[name] for name in saved)]


def _delta_mixer_update(*flat: Any) -> Tensor:
    a = _Arguments.unpack(flat)
    return run_graph(_build, a.inputs(), {"config": a.config, "state_role": "state_pool"}, a.config.engine)["y"]


def _fake_forward(keep_states: bool, for_backward: bool, *flat: Any) -> list[Tensor]:
    a = _Arguments.unpack(flat)
    x, config = a.projections[0], a.config
    outputs = [x.new_empty(*x.shape[:2], config.v_heads, config.value_size)]
    if keep_states:
        conv_state = a.empty_conv_state()
        dtype = torch.float32 if a.initial_state is None else a.initial_state.dtype
        shape = (conv_state.shape[0], config.v_heads, config.key_size, config.value_size)
        outputs += [conv_state, x.new_empty(shape, dtype=dtype)]
    if for_backward:
        outputs += [
            torch.empty_like(outputs[0]),
            *(x.new_empty(*x.shape[:2], run.field.size) for run in find_runs(a.fields())),
        ]
    return outputs


def _delta_mixer_backward(
    d_y: Tensor, d_conv_state: Tensor | None, d_state: Tensor | None, o: Tensor, convolved: list[Tensor], *flat: Any
) -> list[Tensor]:
    """The gradients of the projections, and of the parameters and states that are present."""
    a = _Arguments.unpack(flat)
    gradients = a.empty_gradients()
    count, config, fields = len(a.projections), a.config, a.fields()
    d_conv_weight, d_conv_bias, d_a_log, d_dt_bias, d_norm_weight, d_conv_initial, d_initial = gradients_by_input(
        gradients[count:], (*a.parameters, a.conv_state, a.initial_state), others=0
    )

    def run(
        op: str, inputs: Mapping[str, Tensor | None], options: Mapping[str, Hashable], **into: Tensor | None
    ) -> Any:
        return run_op(op, inputs, options, config.engine, {name: x for name, x in into.items() if x is not None})

    x = {name: part_of(a.projections[field.tensor], field) for name, field in fields.items()}
    dx = {name: part_of(gradients[field.tensor], field) for name, field in fields.items()}
    inputs = {"x": o, "weight": a.parameters.norm_weight, "gate": x.pop("z"), "d_y": d_y}
    d_o = run("rms_norm_backward", inputs, _norm_options(config), d_gate=dx.pop("z"), d_weight=d_norm_weight)["d_x"]

    runs = [(r, y, torch.empty_like(y)) for r, y in zip(find_runs(fields), convolved, strict=True)]
    for r, y, dy in runs:
        x |= {name: part_of(y, within(r, fields[name])) for name in r.names}
        dx |= {name: part_of(dy, within(r, fields[name])) for name in r.names}
    others = {"A_log": a.parameters.A_log, "dt_bias": a.parameters.dt_bias, "initial_state": a.initial_state}
    run(
        "delta_rule_backward",
        {**x, **others, "cu_seqlens": a.cu_seqlens, "d_o": d_o, "d_final_state": d_state},
        _delta_options(config),
        **{f"d_{name}": gradient for name, gradient in dx.items()},
        d_A_log=d_a_log,
        d_dt_bias=d_dt_bias,
        d_initial_state=d_initial,
    )

    for r, _, dy in runs:

        def cut(tensor: Tensor | None, channels: slice = r.channels) -> Tensor | None:
            return None if tensor is None else tensor[:, channels] if tensor.dim() == 3 else tensor[channels]

        sliced = {"weight": a.parameters.conv_weight, "bias": a.parameters.conv_bias, "initial_state": a.conv_state}
        whole = {"x": part_of(a.projections[r.field.tensor], r.field), "cu_seqlens": a.cu_seqlens, "d_y": dy}
        run(
            "causal_conv1d_backward",
            {**whole, **{name: cut(tensor) for name, tensor in sliced.items()}, "d_final_state": cut(d_conv_state)},
            {"activation": "silu"},
            d_x=part_of(gradients[r.field.tensor], r.field),
            d_weight=cut(d_conv_weight),
            d_bias=cut(d_conv_bias),
            d_initial_state=cut(d_conv_initial),
        )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.keep_states, _, projections, *rest = inputs
    saved = output[3 if ctx.keep_states else 1 :]
    ctx.counts, ctx.config = (len(saved), len(projections)), rest[8:]
    ctx.save_for_backward(*saved, *projections, *rest[:8])
    ctx.mark_non_differentiable(*saved)
    # Otherwise the saved outputs would be given gradients of zeros, each as large as they are.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    remaining = iter(ctx.saved_tensors)
    (o, *convolved), projections = (list(itertools.islice(remaining, count)) for count in ctx.counts)
    others = list(remaining)
    d_y = torch.zeros_like(o) if gradients[0] is None else gradients[0]
    d_states = gradients[1:3] if ctx.keep_states else (None, None)
    results = _backward(d_y, *d_states, o, convolved, projections, *others, *ctx.config)
    count = len(projections)
    return None, None, results[:count], *gradients_by_input(results[count:], others[:7], others=1 + len(ctx.config))


_ARGUMENTS = (
    "Tensor[] projections, Tensor conv_weight, Tensor? conv_bias, Tensor A_log, Tensor dt_bias, Tensor norm_weight, "
    "Tensor? conv_state, Tensor? initial_state, Tensor? cu_seqlens, str variant, int k_heads, int v_heads, "
    "int key_size, int value_size, float eps, str gate_activation, bool allow_neg_eigval, str? engine"
)
_forward = fast_path(
    define(
        _delta_mixer,
        _fake_forward,
        schema=f"(bool keep_states, bool for_backward, {_ARGUMENTS}) -> Tensor[]",
        backward=_differentiate,
        setup_context=_save,
    )
)
_IN_PLACE = _ARGUMENTS.replace("Tensor? conv_state, Tensor? ", "Tensor(a!) conv_state, Tensor(b!) ")
_update = fast_path(
    define(_delta_mixer_update, lambda *flat: _fake_forward(False, False, *flat)[0], schema=f"({_IN_PLACE}) -> Tensor")
)
_backward = define(
    _delta_mixer_backward,
    lambda *flat: _Arguments.unpack(flat[5:]).empty_gradients(),
    schema=f"(Tensor d_y, Tensor? d_conv_state, Tensor? d_state, Tensor o, Tensor[] convolved, "
    f"{_ARGUMENTS}) -> Tensor[]",
    backward=refuse_second_derivative,
)


def mix(
    projections: Sequence[Tensor],
    parameters: Parameters,
    config: Config,
    *,
    initial_state: tuple[Tensor, Tensor] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """y, [B,T,HV V], and if asked for the states: the convolution's, [N,C,W], and the delta rule's, [N,HV,K,V]."""
    states = (None, None) if initial_state is None else initial_state
    y, *rest = _forward(
        output_final_state, torch.is_grad_enabled(), list(projections), *parameters, *states, cu_seqlens, *config
    )
    return y.flatten(2), (rest[0], rest[1]) if output_final_state else None


def advance(
    projections: Sequence[Tensor], parameters: Parameters, config: Config, state: tuple[Tensor, Tensor]
) -> Tensor:
    """`mix` outside autograd, with both states updated in place. Returns y, [B,T,HV,V]."""
    y: Tensor = _update(list(projections), *parameters, *state, None, *config)
    return y
