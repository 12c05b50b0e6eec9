"""`nn.RNN`, `nn.GRU` and `nn.LSTM`.

Each layer is one operator that runs torch's own kernel. Traced step by step, it would need a graph for every length.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from compilepath._compat.autograd import recording_gradients
from compilepath.frontend import shim
from compilepath.frontend.nn.packing import sample_count
from compilepath.frontend.traced import run_eagerly
from compilepath.kernels.library import define

_KERNELS: dict[str, Any] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


def install() -> None:
    for kind in (nn.RNN, nn.GRU, nn.LSTM):
        shim.redirect(kind, "forward", _forward)


def _forward(original: Callable[..., Any], module: Any, input: Any, hx: Any = None) -> Any:
    if shim.is_exporting():
        return original(module, input, hx)
    steps, batch_sizes, order, unsorted = input if isinstance(input, PackedSequence) else (input, None, None, None)
    is_packed, is_lstm, directions = batch_sizes is not None, module.mode == "LSTM", 1 + module.bidirectional
    if steps.dim() != (2 if is_packed else 3) or torch.is_autocast_enabled(steps.device.type):
        reason = f"{type(module).__name__} runs its own forward for unbatched sequences, and under autocast"
        return run_eagerly(reason, original, module, input, hx)
    module.check_input(steps, batch_sizes)
    if module.batch_first and not is_packed:
        steps = steps.transpose(0, 1)
    states = _first_states(module, hx, steps, sample_count(input) if is_packed else steps.size(1))
    states = [_in_order(each, order) for each in states]

    names = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * module.bias + ["weight_hr"] * (module.proj_size > 0)
    last_states = []
    for layer in range(module.num_layers):
        if layer:
            steps = functional.dropout(steps, module.dropout, module.training)
        weights = [getattr(module, f"{name}_l{layer}{end}") for end in ("", "_reverse")[:directions] for name in names]
        given = [steps] + [each[layer * directions : (layer + 1) * directions] for each in states] + weights
        trains = torch.is_grad_enabled() and any([each.requires_grad for each in given])  # noqa: C419
        _, steps, *last = recurrent_layer(given, batch_sizes, module.mode, module.bias, trains)
        last_states.append(last)
    ends = tuple(_in_order(torch.cat(each), unsorted) for each in zip(*last_states))
    if is_packed:
        steps = PackedSequence(steps, batch_sizes, order, unsorted)
    elif module.batch_first:
        steps = steps.transpose(0, 1)
    return steps, ends if is_lstm else ends[0]


def _first_states(module: Any, given: Any, steps: Tensor, samples: int) -> list[Tensor]:
    is_lstm, layers = module.mode == "LSTM", module.num_layers * (1 + module.bidirectional)
    widths = [module.proj_size or module.hidden_size] + [module.hidden_size] * is_lstm
    if given is None:
        return [steps.new_zeros(layers, samples, width) for width in widths]
    states = list(given) if is_lstm else [given]
    for state, width in zip(states, widths, strict=True):
        torch._check(state.size(1) == samples, lambda: "the first hidden state has another batch size than the input")
        module.check_hidden_size(state, (layers, state.size(1), width))
    return states


def _in_order(state: Tensor, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(1, order)


def _state_count(mode: str) -> int:
    return 2 if mode == "LSTM" else 1


def _record(
    given: Sequence[Tensor], batch_sizes: Tensor | None, mode: str, bias: bool, trains: bool
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """`given` has the steps, the first states and the weights. Returns what stands for them, and the results."""
    first_weight = 1 + _state_count(mode)
    with recording_gradients(trains):
        # The compiler may reuse an activation's memory before the backward pass.
        own = [each.detach().clone(memory_format=torch.contiguous_format) for each in given[:first_weight]]
        own = [each.requires_grad_(trains) for each in (*own, *(each.data for each in given[first_weight:]))]
        states = own[1:first_weight] if mode == "LSTM" else own[1]
        layer = (states, own[first_weight:], bias, 1, 0.0, trains, len(own[1]) == 2)
        if batch_sizes is None:
            return own, _KERNELS[mode](own[0], *layer, False)
        return own, _KERNELS[mode](own[0], batch_sizes.clone(), *layer)


def _run_layer(
    given: Sequence[Tensor], batch_sizes: Tensor | None, mode: str, bias: bool, trains: bool
) -> list[Tensor]:
    """The first result carries autograd's record to the backward pass, and frees it with its own memory."""
    recorded, carrier = _record(given, batch_sizes, mode, bias, trains), given[0].new_empty(1)
    if trains:
        carrier.untyped_storage().recorded = recorded  # type: ignore[attr-defined]
    return [carrier, *(each.detach().clone(memory_format=torch.contiguous_format) for each in recorded[1])]


def _fake_layer(
    given: Sequence[Tensor], batch_sizes: Tensor | None, mode: str, bias: bool, trains: bool
) -> list[Tensor]:
    steps, *states = given[: 1 + _state_count(mode)]
    output = steps.new_empty(*steps.shape[:-1], states[0].size(0) * states[0].size(2))
    return [steps.new_empty(1), output, *(each.new_empty(each.shape) for each in states)]


def _run_backward(
    carrier: Tensor, given: list[Tensor], grads: list[Tensor], batch_sizes: Tensor | None, mode: str, bias: bool
) -> list[Tensor]:
    own, results = vars(carrier.untyped_storage()).pop("recorded", None) or _record(
        given, batch_sizes, mode, bias, True
    )
    with recording_gradients(False):
        found = torch.autograd.grad(results, own, grads)
    return [each.clone(memory_format=torch.contiguous_format) for each in found]  # two biases may share one


recurrent_layer = define(
    "recurrent_layer(Tensor[] given, Tensor? batch_sizes, str mode, bool bias, bool trains) -> Tensor[]",
    _run_layer,
    _fake_layer,
)
_layer_backward = define(
    "recurrent_layer_backward(Tensor carrier, Tensor[] given, Tensor[] grads, Tensor? batch_sizes, str mode, "
    "bool bias) -> Tensor[]",
    _run_backward,
    lambda carrier, given, *_: [each.new_empty(each.shape) for each in given],
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    given, batch_sizes, ctx.mode, ctx.bias, _ = inputs
    ctx.save_for_backward(output[0], batch_sizes, *given)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    carrier, batch_sizes, *given = ctx.saved_tensors
    return _layer_backward(carrier, given, grads[1:], batch_sizes, ctx.mode, ctx.bias), None, None, None, None


torch.library.register_autograd(recurrent_layer, _backward, setup_context=_save)
