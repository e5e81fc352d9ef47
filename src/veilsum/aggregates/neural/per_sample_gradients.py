"""Per-example gradients from one forward and one backward pass.

The module runs under `torch.vmap`, so it sees every example as a batch of one and cannot mix examples. Its calls of
common layers are redirected to `layers.GradientRecorder`. A weight that it uses in any other way gets one copy for
each example, which is correct for any computation.

Claim: an example's gradient depends only on that example, its own random seed and the weights.

- Dropout masks are a function of the example's seed. With masks from a sequential generator, one more example would
  shift the masks of all the others.
- At a branch on a tensor's value, the pass follows most of its examples, and defers the others to a later pass. So
  each example is computed along the branches that it would take alone.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from veilsum.aggregates.neural.clipping import Gradient
from veilsum.aggregates.neural.guards import IndexGuard
from veilsum.aggregates.neural.layers import GradientRecorder
from veilsum.aggregates.neural.modules import Batch, IsolatedModule
from veilsum.aggregates.neural.recurrent import CellType, run_recurrent_layers

_MASK_OFFSET_COUNT = 262_139  # a prime


class PassResult(NamedTuple):
    """The gradients of one pass. The two masks have an element for each row, and are never both true."""

    gradients: list[Gradient]
    is_valid: Tensor
    is_deferred: Tensor  # the row took another branch, and needs another pass


class DropoutMasks:
    """Dropout masks, as windows of one random sequence at offsets that each example's seed determines.

    The masks need not be secret or independent of each other: the bound holds for every choice of seeds.
    """

    def __init__(self) -> None:
        self._windows: dict[tuple[float, int], Tensor] = {}

    def select_masks(self, keep_probability: float, size: int, seeds: Tensor, call_index: int) -> Tensor:
        """Return `size` values for each of `seeds`: 1/`keep_probability` with that probability, and otherwise 0."""
        key = keep_probability, size
        if key not in self._windows:
            generator = torch.Generator().manual_seed(size)
            uniform = torch.rand(size + _MASK_OFFSET_COUNT, generator=generator, device="cpu")
            sequence = (uniform < keep_probability).float() / (keep_probability or 1)
            self._windows[key] = sequence.to(seeds.device).unfold(0, size, 1)
        high_bits, low_bits = seeds >> 32, seeds & (2**32 - 1)
        return self._windows[key][(low_bits + call_index * high_bits) % _MASK_OFFSET_COUNT]


class _CallWithExampleAxis(torch.autograd.Function):
    """Calls a function from inside vmap, on tensors whose leading axis is that of the examples."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        raise NotImplementedError("The examples are not under vmap.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Callable[..., Any], seed: Tensor, *tensors: Tensor) -> Any:
        if in_dims[1] is None:
            raise NotImplementedError("The module calls a layer under a vmap of its own.")
        arguments = [
            tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, in_dims[2:], strict=True)
        ]
        return function(*arguments), 0


class _LayerInterceptor(IndexGuard):
    """Redirects the calls of one pass. A handler returns `NotImplemented` to leave its call to vmap.

    Attributes:
        is_active: Whether each row has taken every branch that the pass has.
        validity_flags: Scalars under vmap, each of which is false for an example with an index out of range.
    """

    def __init__(
        self, module: IsolatedModule, recorder: GradientRecorder, masks: DropoutMasks, seeds: Tensor
    ) -> None:
        self._recorder = recorder
        self._shared_ids = module.tensor_ids
        self._masks = masks
        self._seeds = seeds
        self._example_seed = seeds
        self._mask_count = 0
        self._weight_copies: dict[int, Tensor] = {}
        self.is_active = torch.ones(len(seeds), dtype=torch.bool, device="cpu")
        self.validity_flags: list[Tensor] = []

    def begin_example(self, example_seed: Tensor) -> None:
        """Set the seed under vmap, which marks the vmap that runs over the examples."""
        self._example_seed = example_seed
        self.validity_flags.append(example_seed == example_seed)

    def require_valid(self, is_valid: Tensor) -> None:
        self.validity_flags.append(is_valid.to(self._seeds.device))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.guard_arguments(func, args, kwargs or {})
        if func is functional.multi_head_attention_forward and hasattr(
            torch.overrides, "redispatch_function"
        ):
            with self:  # intercepts the calls that the function makes
                return torch.overrides.redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if handler := _HANDLERS.get(func):
            result = handler(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if getattr(getattr(func, "__self__", None), "__name__", None) in ("shape", "dtype", "device", "ndim"):
            return func(*args)
        return func(*self._copy_weights(args), **{key: self._copy_weights(kwargs[key]) for key in kwargs})

    def _call(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        return _CallWithExampleAxis.apply(function, self._example_seed, *self._copy_weights(tensors))

    def _copy_weights(self, value: Any) -> Any:
        """Return `value` with each trainable weight in it replaced by the example's own copy."""
        if type(value) is tuple or type(value) is list:
            return type(value)(map(self._copy_weights, value))
        if not self._recorder.is_trainable(value):
            return value
        if id(value) not in self._weight_copies:
            self._weight_copies[id(value)] = self._call(
                lambda: self._recorder.copy_weight(value, len(self._seeds))
            )
        return self._weight_copies[id(value)]

    def _are_shared(self, *weights: Tensor | None) -> bool:
        """Return whether all `weights` are the module's own, and so are the same for every example."""
        return all(weight is None or id(weight) in self._shared_ids for weight in weights)

    def _can_record(self, *weights: Tensor | None) -> bool:
        return self._are_shared(*weights) and any(map(self._recorder.is_trainable, weights))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if not self._can_record(weight, bias) or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
            return NotImplemented
        return self._call(lambda inputs: self._recorder.linear(inputs, weight, bias), input)

    def _addmm(self, bias: Tensor | None, input: Tensor, weight: Tensor, **options: Any) -> Any:
        is_linear = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[1:]) and not options
        if not is_linear or not self._can_record(weight, bias):
            return NotImplemented
        return self._call(
            lambda inputs: self._recorder.linear(inputs, weight, bias, is_transposed=True), input
        )

    def _matmul(self, input: Tensor, other: Tensor, **options: Any) -> Any:
        return self._addmm(None, input, other, **options)

    def _convolution(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any, **named_options: Any
    ) -> Any:
        if not self._can_record(weight, bias):
            return NotImplemented
        return self._call(
            lambda inputs: self._recorder.convolution(inputs, weight, bias, *options, **named_options), input
        )

    def _embedding(
        self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
    ) -> Any:
        if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
            raise NotImplementedError("The embedding's options depend on the whole batch.")
        if self._can_record(weight):
            return self._call(lambda tokens: self._recorder.embedding(tokens, weight, padding_idx), input)
        if self._are_shared(weight):
            return NotImplemented
        # vmap would concatenate the examples' weights, and apply `padding_idx` only to the first example.
        indices = input.reshape(-1, 1).long()
        rows = weight.gather(0, indices.expand(-1, weight.shape[1]))
        if padding_idx is not None:
            rows = torch.where(indices == padding_idx % len(weight), rows.detach(), rows)
        return rows.reshape(*input.shape, -1)

    def _normalize(
        self,
        input: Tensor,
        normalize: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
        weight: Tensor | None,
        bias: Tensor | None,
        *,
        is_per_channel: bool,
    ) -> Any:
        if not self._can_record(weight, bias):
            return NotImplemented
        record = self._recorder.normalization
        return self._call(
            lambda inputs: record(inputs, normalize, weight, bias, is_per_channel=is_per_channel), input
        )

    def _layer_norm(
        self, input: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        def normalize(samples: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return functional.layer_norm(samples, shape, weight, bias, eps)

        return self._normalize(input, normalize, weight, bias, is_per_channel=False)

    def _group_norm(
        self, input: Tensor, group_count: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        def normalize(samples: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return functional.group_norm(samples, group_count, weight, bias, eps)

        return self._normalize(input, normalize, weight, bias, is_per_channel=True)

    def _batch_norm(
        self, input: Tensor, mean: Any, variance: Any, weight: Any = None, bias: Any = None, **options: Any
    ) -> Any:
        def normalize(samples: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return functional.batch_norm(samples, mean, variance, weight, bias, **options)

        if options["training"] or not self._are_shared(mean, variance):
            return NotImplemented
        return self._normalize(input, normalize, weight, bias, is_per_channel=True)

    def _select_masks(self, keep_probability: float, shape: Sequence[int]) -> Tensor:
        self._mask_count += 1
        masks = self._masks.select_masks(keep_probability, math.prod(shape), self._seeds, self._mask_count)
        return masks.view(len(masks), *shape)

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, rank: int = 0
    ) -> Any:
        """Drop elements, or with a `rank`, whole channels that have that many axes."""
        if not training or not p or not input.numel():
            return input
        spatial_rank = min(rank, max(input.ndim - 2, 1))
        shape = (*input.shape[: input.ndim - spatial_rank], *[1] * spatial_rank)
        masks = self._call(lambda: self._select_masks(1 - p, shape))
        return input.mul_(masks) if inplace else self._copy_weights(input) * masks

    def _fill_bernoulli(self, tensor: Tensor, p: float | Tensor = 0.5, **options: Any) -> Any:
        if isinstance(p, Tensor):
            return NotImplemented
        return tensor.copy_(self._call(lambda: self._select_masks(p, tensor.shape) > 0))

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Compute attention explicitly. The fused kernels draw their own dropout masks, and are not deterministic."""
        query, key, value, attn_mask = self._copy_weights((query, key, value, attn_mask))
        if enable_gqa:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], dim=-3)
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is None:
            return self._dropout(scores.softmax(-1), dropout_p) @ value
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).float()
        has_key = (attn_mask != -math.inf).any(-1, keepdim=True)  # a query with no key gives zeros
        probabilities = (scores + torch.where(has_key, attn_mask, 0)).softmax(-1)
        return (self._dropout(probabilities, dropout_p) @ value) * has_key

    def _recurrent(self, input: Tensor, states: Any, weights: Any, *options: Any, cell_type: CellType) -> Any:
        if not isinstance(options[0], bool) or not self._are_shared(*weights):
            raise NotImplementedError("The sequences are packed, or the weights are computed.")
        has_biases, _, dropout_p, is_training, is_bidirectional, is_batch_first = options

        def apply_dropout(inputs: Tensor) -> Tensor:
            if not is_training or not dropout_p:
                return inputs
            return inputs * self._select_masks(1 - dropout_p, inputs.shape[1:])

        def run_layers(inputs: Tensor, *initial_states: Tensor) -> tuple[Tensor, ...]:
            outputs, *final_states = run_recurrent_layers(
                cell_type,
                inputs if is_batch_first else inputs.transpose(1, 2),
                initial_states,
                weights,
                has_biases=has_biases,
                is_bidirectional=is_bidirectional,
                recorder=self._recorder,
                dropout=apply_dropout,
            )
            return outputs if is_batch_first else outputs.transpose(1, 2), *final_states

        return self._call(run_layers, input, *(states if cell_type == "lstm" else [states]))

    def _branch(self, condition: Tensor) -> bool:
        """Return the value of `condition` for most of the active rows, and deactivate the others."""
        decisions: list[bool] = []

        def decide(conditions: Tensor) -> Tensor:
            values = conditions.reshape(len(conditions)).bool().cpu()
            decisions.append(2 * int(values[self.is_active].sum()) > int(self.is_active.sum()))
            self.is_active &= values == decisions[0]
            return conditions

        self._call(decide, condition)
        return decisions[0]

    def _item(self, tensor: Tensor) -> Any:
        return self._branch(tensor) if tensor.dtype == torch.bool else NotImplemented

    def _contains(self, tensor: Tensor, element: Any) -> bool:
        return self._branch((tensor == element).any())

    def _view(self, tensor: Tensor, *shape: Any, **options: Any) -> Any:
        """Copy if necessary, because a convolution's output may not have the memory layout that the module expects."""
        tensor = self._copy_weights(tensor)
        try:
            return tensor.view(*shape, **options)
        except RuntimeError:
            return tensor.reshape(*shape, **options)

    def _reject(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError(
            "The call depends on memory layout, or could index another example's weights."
        )


_HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _LayerInterceptor._linear,
    torch.addmm: _LayerInterceptor._addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _LayerInterceptor._matmul),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _LayerInterceptor._convolution),
    functional.embedding: _LayerInterceptor._embedding,
    **dict.fromkeys((torch.embedding, torch.as_strided, Tensor.as_strided), _LayerInterceptor._reject),
    Tensor.view: _LayerInterceptor._view,
    functional.layer_norm: _LayerInterceptor._layer_norm,
    functional.group_norm: _LayerInterceptor._group_norm,
    functional.batch_norm: _LayerInterceptor._batch_norm,
    functional.dropout: _LayerInterceptor._dropout,
    functional.dropout1d: functools.partial(_LayerInterceptor._dropout, rank=1),
    functional.dropout2d: functools.partial(_LayerInterceptor._dropout, rank=2),
    functional.dropout3d: functools.partial(_LayerInterceptor._dropout, rank=3),
    Tensor.bernoulli_: _LayerInterceptor._fill_bernoulli,
    functional.scaled_dot_product_attention: _LayerInterceptor._attention,
    torch.lstm: functools.partial(_LayerInterceptor._recurrent, cell_type="lstm"),
    torch.gru: functools.partial(_LayerInterceptor._recurrent, cell_type="gru"),
    torch.rnn_tanh: functools.partial(_LayerInterceptor._recurrent, cell_type="tanh"),
    torch.rnn_relu: functools.partial(_LayerInterceptor._recurrent, cell_type="relu"),
    Tensor.__bool__: _LayerInterceptor._branch,
    Tensor.item: _LayerInterceptor._item,
    Tensor.__contains__: _LayerInterceptor._contains,
}


def compute_batched_gradients(module: IsolatedModule, masks: DropoutMasks, batch: Batch) -> PassResult:
    """Return the gradient of each example in `batch`. Raise if vmap does not support the module."""
    recorder = GradientRecorder(module.weights, module.device)
    interceptor = _LayerInterceptor(module, recorder, masks, batch.seeds)

    def compute_example_loss(
        inputs: tuple[Tensor, ...], target: Tensor, seed: Tensor
    ) -> tuple[Tensor, Tensor]:
        interceptor.begin_example(seed)
        example_inputs = [tensor[None] for tensor in inputs]
        with interceptor:
            loss = module.compute_loss(example_inputs, target[None])
        return loss, torch.stack(interceptor.validity_flags).all()

    losses, is_valid = torch.vmap(compute_example_loss)(*batch)
    if losses.requires_grad:
        leaves = [recorder.anchor, *module.weights.values()]
        if any(item is not None for item in torch.autograd.grad(losses.sum(), leaves, allow_unused=True)[1:]):
            raise NotImplementedError("A weight was used by code that the interceptor does not see.")
    is_active = interceptor.is_active.to(module.device)
    return PassResult(recorder.collect_gradients(), is_valid & is_active, ~is_active)


def compute_single_gradient(module: IsolatedModule, batch: Batch) -> PassResult:
    """Return the gradient of a batch of one by ordinary autograd, which supports any module."""
    with module.use_seed(int(batch.seeds[0])), IndexGuard():
        loss = module.compute_loss(batch.inputs, batch.targets)
    recorder = GradientRecorder(module.weights, module.device)
    weights = list(module.weights.values())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True):
        if gradient is not None:
            recorder.add_dense_term(weight, gradient[None].clone(memory_format=torch.contiguous_format))
    is_valid = torch.ones(1, dtype=torch.bool, device=module.device)
    return PassResult(recorder.collect_gradients(), is_valid, ~is_valid)
