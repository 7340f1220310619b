"""What a GPU must hold, and what the budgets and the docs reckon with."""

from functools import partial

import gpus
import pytest
import torch
import transformers
from accelerate import Accelerator
from harness import Job, load_prepared
from stand_in import stand_in
from tiny import shaped

import train
from plainloop.config import Lora
from plainloop.hardware import budgets
from plainloop.models.lora import add_lora
from plainloop.startup import capacity


def kept_for_backward(model, tokens):
    """The bytes that a forward pass leaves, beside the weights."""
    weights, kept = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autocast("cuda", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.get_base_model().model(torch.zeros(1, tokens, dtype=torch.long, device="cuda"), use_cache=False)
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


def test_the_estimate_of_activations_under_lora_is_near_what_a_model_keeps():
    model = add_lora(shaped(2, "cpu", vocab_size=8).bfloat16(), Lora(), "CAUSAL_LM", False)
    with stand_in():
        per_token = (kept_for_backward(model.cuda(), 16) - kept_for_backward(model, 8)) / 8
    assert 0.7 < per_token / budgets.activation_bytes(model, 2) < 1.1


def test_the_budget_leaves_room_for_experts_with_their_adapters_folded_in():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 8}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = add_lora(transformers.MixtralForCausalLM(config).bfloat16(), Lora(r=2), "CAUSAL_LM", False)
    with stand_in():
        short, long = (kept_for_backward(model.cuda(), tokens) for tokens in (8, 16))
    memory, weights = 250 * 10**6, sum(parameter.nbytes for parameter in model.parameters())
    tokens = budgets.budgets_for(model, memory, half=True, trains=True).train
    needed = weights + short + (tokens - 8) * (long - short) / 8
    assert short > 0.9 * weights and 0.6 * memory < needed < 0.9 * memory


def frozen_types(project):
    gpus.enter("t4")
    task, *_ = project.load(precision="fp16")
    model = load_prepared(Accelerator(mixed_precision="fp16"), task)
    computed_in = {layer.compute_dtype for layer in model.modules() if hasattr(layer, "compute_dtype")}
    frozen = {p.dtype for p in model.parameters() if p.is_floating_point() and not p.requires_grad}
    return frozen | computed_in, {p.dtype for p in model.parameters() if p.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.in_ci("nf4")
def test_under_fp16_the_frozen_model_is_held_and_computed_in_fp16(project, quantize):
    project.keys |= {"model__lora": {}, "model__quantize": quantize}
    assert Job(project.folder, 1, frozen_types, project).values == [({torch.float16}, {torch.float32})]


def hold_bytes(count):
    capacity._memory_of_a_process = lambda accelerator: count


def test_under_fp16_a_frozen_model_is_reckoned_at_two_bytes(project):
    before = gpus.stand_in_and(partial(hold_bytes, 1000), kind="t4")
    assert "(2 bytes a parameter)" in project.refusal(before=before, precision="fp16", model__lora={})


def grouped_calls(flags, gpu):
    """Whether attention was asked to take grouped key heads, for each call outside the start-up checks."""
    gpus.enter(gpu)
    attention, load, calls = torch.nn.functional.scaled_dot_product_attention, train.parallelize, set()

    def watched(*tensors, **options):
        calls.add(options.get("enable_gqa", False))
        return attention(*tensors, **options)

    def load_then_watch(*arguments, **options):
        model = load(*arguments, **options)
        torch.nn.functional.scaled_dot_product_attention = watched
        return model

    train.parallelize = load_then_watch
    assert train.main(flags) == 0
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "precision"), [("t4", "fp16"), ("bf16", "fp32"), ("bf16", "bf16")])
def test_an_unpadded_batch_on_the_padded_path_never_gets_the_quadratic_kernel(project, gpu, precision):
    project.module(
        "padded", "from plainloop.tasks.causal_lm import CausalLM\nclass Padded(CausalLM):\n    may_pack = False"
    )
    keys = {"task": "padded.Padded", "train__max_batch_tokens": 1, "train__max_steps": 1, "data__eval": {}}
    [calls] = Job(project.folder, 1, grouped_calls, project.flags(precision=precision, **keys), gpu).values
    assert calls == {precision == "bf16"}
