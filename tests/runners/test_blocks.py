"""Attention over a shared prefix, a block at a time."""

import pytest
import torch
from harness import load_prepared
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from plainloop.batch import Batch
from plainloop.runners.blocks import Blocks
from plainloop.runners.packing import pack


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=6),
    st.integers(1, 6),
    st.booleans(),
)
def test_attention_in_blocks_is_that_of_each_row(rows, size, has_window):
    layout = pack(rows)
    slots, width = layout["slots"], layout["slots"].shape[1]
    generator = torch.Generator().manual_seed(0)
    states = [torch.randn(1, heads, len(layout["origins"]), 4, generator=generator).double() for heads in (4, 2, 2)]
    states = [part.requires_grad_() for part in states]
    allowed = torch.ones(width, width).tril().triu(-2 if has_window else -width).bool()
    mask = allowed[None, None] if has_window else torch.ones(1, 1, 1, 1).bool()
    found = Blocks(slots, layout["origins"], size, torch.device("cpu")).attend(*states, mask)[0]
    by_row = [part[0][:, slots].transpose(0, 1) for part in states]
    wanted = torch.nn.functional.scaled_dot_product_attention(*by_row, allowed, enable_gqa=True)
    wanted = wanted.transpose(1, 2).flatten(0, 1)[layout["origins"]]
    gradients = [torch.autograd.grad(output.square().sum(), states) for output in (found, wanted)]
    torch.testing.assert_close((found, gradients[0]), (wanted, gradients[1]))


@pytest.mark.parametrize(("rows", "answer"), [(2, 10), (2, 300), (2, 900), (12, 40)])
def test_a_shared_start_keeps_less_for_the_backward_pass_and_multiplies_less(
    project, model_folder, accelerator, rows, answer
):
    project.keys["model__name"] = model_folder("llama", max_position_embeddings=4096)

    def cost(prompts):
        texts = [{"prompt": prompt, "completion": chr(65 + n) + "7" * answer} for n, prompt in enumerate(prompts)]
        task, data, _ = project.load(data__train=project.write("long", texts))
        model, kept = load_prepared(accelerator, task), {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), FlopCounterMode(display=False) as f:
            task.score(model, Batch(list(data), task.collate(list(data))))
        return sum(storage.nbytes() for storage in kept.values()), f.get_total_flops()

    shared, apart = cost(["1" * 1500] * rows), cost([chr(65 + n) + "1" * 1499 for n in range(rows)])
    own_share = (1500 + rows * answer) / (rows * (1500 + answer))
    assert shared[0] < 1.3 * own_share * apart[0] and shared[1] < apart[1]
