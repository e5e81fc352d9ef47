"""LSTM, GRU and Elman layers as explicit linear maps, because their fused kernels hide the gradient at each step.

The equations and the order of the weights are those of `torch.nn.LSTM`, `GRU` and `RNN`.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from veilsum.aggregates.neural.layers import GradientRecorder

type CellType = Literal["lstm", "gru", "tanh", "relu"]


class _DirectionWeights(NamedTuple):
    input_weight: Tensor
    hidden_weight: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None


def run_recurrent_layers(
    cell_type: CellType,
    inputs: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    has_biases: bool,
    is_bidirectional: bool,
    recorder: GradientRecorder,
    dropout: Callable[[Tensor], Tensor],
) -> tuple[Tensor, ...]:
    """Return the outputs and the final states.

    `inputs` has the axes (example, batch, time, feature). Each of `states`, which are the hidden state and for an LSTM
    the cell state, has the axes (example, layer and direction, batch, feature).
    """
    direction_count = 2 if is_bidirectional else 1
    state_count = states[0].shape[1]
    group_size = len(weights) // state_count
    final_states = []
    for layer_start in range(0, state_count, direction_count):
        if layer_start:
            inputs = dropout(inputs)
        outputs = []
        for index in range(layer_start, layer_start + direction_count):
            group = weights[index * group_size : (index + 1) * group_size]
            direction_weights = _DirectionWeights(
                input_weight=group[0],
                hidden_weight=group[1],
                input_bias=group[2] if has_biases else None,
                hidden_bias=group[3] if has_biases else None,
                projection=group[-1] if group_size % 2 else None,
            )
            initial_state = [state[:, index] for state in states]
            output, final_state = _run_direction(
                cell_type, inputs, initial_state, direction_weights, recorder, is_reversed=index > layer_start
            )
            outputs.append(output)
            final_states.append(final_state)
        inputs = torch.cat(outputs, dim=-1) if is_bidirectional else outputs[0]
    return inputs, *(torch.stack(state, dim=1) for state in zip(*final_states, strict=True))


def _run_direction(
    cell_type: CellType,
    inputs: Tensor,
    state: list[Tensor],
    weights: _DirectionWeights,
    recorder: GradientRecorder,
    *,
    is_reversed: bool,
) -> tuple[Tensor, list[Tensor]]:
    if is_reversed:
        inputs = inputs.flip(2)
    input_terms = recorder.linear(inputs, weights.input_weight, weights.input_bias)
    # Everything in the gates but the product with the hidden state. A GRU keeps the input's terms apart.
    hidden_bias = 0 if weights.hidden_bias is None else weights.hidden_bias.detach()
    hidden_terms = (torch.zeros_like(input_terms) if cell_type == "gru" else input_terms) + hidden_bias
    hidden_states: list[Tensor] = []
    hidden_terms = recorder.observe_recurrence(
        hidden_terms, hidden_states, weights.hidden_weight, weights.hidden_bias
    )
    matrix = weights.hidden_weight.detach().T
    outputs = []
    for input_gates, terms in zip(input_terms.unbind(2), hidden_terms.unbind(2), strict=True):
        hidden_states.append(state[0].detach())
        gates = (state[0] @ matrix).add_(terms)
        state = (
            _update_gru(input_gates, gates, state[0])
            if cell_type == "gru"
            else _update_cell(cell_type, gates, state)
        )
        if weights.projection is not None:
            state[0] = recorder.linear(state[0], weights.projection)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if is_reversed else outputs, dim=2), state


def _update_gru(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor) -> list[Tensor]:
    input_reset, input_update, input_candidate = input_gates.chunk(3, dim=-1)
    hidden_reset, hidden_update, hidden_candidate = hidden_gates.chunk(3, dim=-1)
    candidate = (input_candidate + (input_reset + hidden_reset).sigmoid() * hidden_candidate).tanh()
    return [candidate + (input_update + hidden_update).sigmoid() * (hidden - candidate)]


def _update_cell(cell_type: CellType, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
    if cell_type != "lstm":
        return [gates.tanh() if cell_type == "tanh" else gates.relu()]
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
    cell = torch.addcmul(
        forget_gate.sigmoid() * state[1], input_gate.sigmoid(), candidate.contiguous().tanh()
    )
    return [output_gate.sigmoid() * cell.tanh(), cell]
