"""Run a padded batch through a model's layers without its padding.

The model gets the batch as usual, so its positions, masks and head are its own. Before the first layer, the rows are
put end to end, and after the last they are laid out again, with zeros for padding. In between, only attention needs
to know about rows. It takes them in groups of about one length, and no token ever attends to another row's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.batch import Batch
from plainloop.models.hooks import users_hooks
from plainloop.models.layers import layers_of
from plainloop.runners.attention import can_pack, has_packed_attention, lean_sdpa, use_packed_attention
from plainloop.runners.probes import passes, reproduces
from plainloop.tensors import send


def group_by_length(lengths: list[int], worth: int) -> list[list[int]]:
    """The rows' numbers, longest first. A new group starts where that saves more than `worth` tokens of padding."""
    groups: list[list[int]] = []
    for done, row in enumerate(sorted(range(len(lengths)), key=lambda row: -lengths[row])):
        if not groups or (lengths[groups[-1][0]] - lengths[row]) * (len(lengths) - done) > worth:
            groups.append([])
        groups[-1].append(row)
    return groups


@dataclass
class Unpadded:
    """The layout of one batch. Each group of rows is as wide as its longest."""

    rows: int
    width: int
    groups: list[tuple[Tensor, int]]  # The rows of each, and its width.
    positions: Tensor  # Of the tokens that are computed, in the padded rows end to end.

    @classmethod
    def of(cls, groups: list[list[int]], lengths: list[int], width: int, device: torch.device) -> "Unpadded":
        widths = [lengths[group[0]] for group in groups]
        positions = [
            (torch.tensor(group)[:, None] * width + torch.arange(own)).flatten()
            for group, own in zip(groups, widths, strict=True)
        ]
        rows = send([row for group in groups for row in group], device).split([len(group) for group in groups])
        return cls(len(lengths), width, list(zip(rows, widths, strict=True)), send(torch.cat(positions), device))

    def firsts(self) -> Tensor:
        """Where each row starts, among the tokens that are computed."""
        widths = torch.tensor([width for rows, width in self.groups for _ in range(len(rows))])
        return send(widths.cumsum(0) - widths, self.positions.device)

    def pack(self, value: Any) -> Any:
        """A layer's argument that has a vector for each position, as states and rotary angles do. Others stay."""
        if type(value) is tuple:
            return tuple(map(self.pack, value))
        if not (torch.is_tensor(value) and value.ndim == 3 and value.shape[1] == self.width):
            return value
        return value.expand(self.rows, -1, -1).flatten(0, 1).index_select(0, self.positions)[None]

    def unpack(self, states: Tensor) -> Tensor:
        padded = states.new_zeros(self.rows * self.width, states.shape[-1])
        return padded.index_put((self.positions,), states[0]).unflatten(0, (self.rows, self.width))

    @torch.compiler.disable
    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **arguments: Any
    ) -> Tensor:
        """The states are [1, heads, tokens, size]. `mask` is the model's own, for the padded rows."""
        sizes = [len(rows) * width for rows, width in self.groups]
        parts = (states.transpose(1, 2).squeeze(0).split(sizes) for states in (query, key, value))
        outputs = []
        for (rows, width), *own in zip(self.groups, *parts, strict=True):
            as_rows = (states.unflatten(0, (len(rows), width)).transpose(1, 2) for states in own)
            own_mask = mask[..., :width, :width].index_select(0, rows)
            output, _ = lean_sdpa(module, *as_rows, own_mask, **arguments)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs)[None]


def is_as_checked(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    """The start-up checks speak for rows of tokens and their mask. They cannot see what a user's hook takes."""
    has_only_text = set(inputs) - {"token_type_ids"} == {"input_ids", "attention_mask"}
    return has_only_text and inputs["attention_mask"].ndim == 2 and not users_hooks(model)


def row_lengths(mask: Tensor, batch: Batch | None = None) -> list[int]:
    """Up to each row's last token. If the mask is one of `batch`'s tensors, a GPU is not waited for."""
    names = [name for name, tensor in batch.tensors.items() if tensor is mask] if batch else []
    mask = batch.on_cpu(names[0]) if batch and names else mask.cpu()
    return ((mask != 0) * torch.arange(mask.shape[1])).amax(1).add(1).tolist()


def without_padding(model: PreTrainedModel, inputs: dict[str, Any], lengths: list[int]) -> dict[str, Any]:
    """The inputs of a model that passed `try_unpadded`, with a layout if there is enough padding to leave out."""
    if not has_packed_attention(model):  # It was changed since.
        return inputs
    mask = inputs["attention_mask"]
    worth = 8 if mask.device.type == "cpu" else 1024  # In tokens, about what one more call of attention costs.
    if len(groups := group_by_length(lengths, worth)) == 1:
        return inputs
    return inputs | {"layout": Unpadded.of(groups, lengths, mask.shape[1], mask.device)}


def try_unpadded(
    model: PreTrainedModel,
    run: Callable[[dict[str, Any]], Tensor],
    batch_of: Callable[[int], dict[str, Tensor]],
    tolerance: float,
) -> bool:
    """Set the model up for `without_padding`, if `run` then gives what it gave. Ordinary calls work as before."""
    layers = layers_of(model)
    if not (layers and isinstance(model, PreTrainedModel) and can_pack(model)):
        return False
    # The last layer must run, and be the last to.
    if model.config.is_encoder_decoder or getattr(model.config, "layerdrop", None):
        return False
    use_packed_attention(model, False)
    batches = [{name: rows.flip(0).to(model.device) for name, rows in batch_of(seed).items()} for seed in range(3)]
    own = [_real_positions(run(inputs), inputs) for inputs in batches]
    use_packed_attention(model, True)
    hooks = [] if _pack_arguments in layers[0]._forward_pre_hooks.values() else _add_hooks(layers)

    def check(seed: int) -> bool:
        inputs, mask = batches[seed], batches[seed]["attention_mask"]
        lengths = row_lengths(mask)
        *longer, shortest = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        layout = Unpadded.of([longer, [shortest]], lengths, mask.shape[1], model.device)

        def unpadded() -> Tensor:
            return _real_positions(run(inputs | {"layout": layout}), inputs)

        def ordinary() -> Tensor:
            return _real_positions(run(inputs), inputs)

        return reproduces(unpadded, own[seed], tolerance) and reproduces(ordinary, own[seed], tolerance)

    if not (works := passes(check)):
        use_packed_attention(model, False)
        for hook in hooks:
            hook.remove()
    return works


def _real_positions(logits: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    mask = inputs["attention_mask"]
    return logits[mask != 0] if logits.ndim == 3 and logits.shape[:2] == mask.shape else logits


def _add_hooks(layers: list[Any]) -> list[Any]:
    """They stay, as gradient checkpointing calls a layer again later. Without a layout they do nothing."""
    hooks = [layer.register_forward_pre_hook(_pack_arguments, with_kwargs=True) for layer in layers]
    return [*hooks, layers[-1].register_forward_hook(_unpack_output, with_kwargs=True)]


def _pack_arguments(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if not isinstance(layout := named.get("layout"), Unpadded):
        return None
    return layout.pack(arguments), {name: layout.pack(value) for name, value in named.items()}


def _unpack_output(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> Any:
    if not isinstance(layout := named.get("layout"), Unpadded):
        return None
    return layout.unpack(output) if torch.is_tensor(output) else (layout.unpack(output[0]), *output[1:])
