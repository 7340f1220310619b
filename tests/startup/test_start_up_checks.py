"""The start-up checks hold under every condition that a run can have, and never give a reason that is not true."""

import json
from functools import partial
from itertools import pairwise

import families
import families_with_lora
import gpus
import kernels
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from harness import Job, evaluating, load_prepared
from stand_in import stand_in
from transformers import modeling_flash_attention_utils as flash

from plainloop.config import Lora
from plainloop.errors import UserError
from plainloop.hardware.budgets import budgets_for
from plainloop.models.lora import add_lora
from plainloop.runners import packing, probes
from plainloop.runners.probes import probing, reproduces

TF32_SWITCHES = {
    "older": partial(torch.set_float32_matmul_precision, "high"),
    "newer": partial(setattr, torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


def packs_under_tf32(project, switch):
    gpus.enter()
    TF32_SWITCHES[switch]()
    task, *_ = project.load()
    model = load_prepared(Accelerator(), task)
    values = torch.full((1, 1), 1 + 2**-15, device="cuda")
    return task.runner_for(model).packed, (values @ values).item()


@pytest.mark.parametrize("switch", TF32_SWITCHES)
def test_tf32_is_off_for_the_checks_and_on_again_for_the_run(project, switch):
    job = Job(project.folder, 1, packs_under_tf32, project, switch)
    assert job.values == [(True, 1.0)] and "Note" not in job.output


def flash_attention(query, key, value, dropout_p=0.0, softmax_scale=None, causal=False):
    if query.dtype == torch.float32:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    options = {"is_causal": causal and query.shape[1] > 1, "scale": softmax_scale, "enable_gqa": True}
    heads_first = (states.transpose(1, 2) for states in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def flash_attention_on_rows(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False
):
    rows = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    parts = [(query[None, a:b], key[None, c:d], value[None, c:d]) for (a, b), (c, d) in rows]
    return torch.cat([flash_attention(*part, 0.0, softmax_scale, causal)[0] for part in parts])


def install_flash_attention(sees_padding=False):
    """Its two functions in plain torch, behind transformers' own integration."""
    functions = flash_attention, flash_attention_on_rows, None, flash._pad_input, flash._unpad_input
    flash._lazy_imports = lambda *arguments, **options: functions
    transformers.PreTrainedModel._check_and_adjust_attn_implementation = lambda model, name, *_, **__: name or "sdpa"
    if sees_padding:
        transformers.AttentionMaskInterface.register("flash_attention_2", lambda **_: None)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "lora"), [("bf16", None), ("t4", {"r": 2})])
@pytest.mark.in_ci("t4-lora1")
def test_flash_attention_is_checked_in_half_precision(project, model_folder, gpu, lora):
    project.keys |= {"model__name": model_folder("llama", initializer_range=0.1), "model__lora": lora}
    project.keys |= {"train__lr": 1e-4, "train__max_steps": 2, "eval__generate": {"always": True, "max_new_tokens": 3}}
    keys = {"model__kwargs": {"attn_implementation": "flash_attention_2"}, "precision": gpus.PRECISIONS[gpu]}
    run = project.run("flash", before=gpus.stand_in_and(install_flash_attention, kind=gpu), **keys)
    assert "cannot be packed with flash_attention_2 attention. It runs padded batches." in run.output
    assert "at a time" not in run.output and "chunked head" not in run.output
    assert run.losses() == pytest.approx(project.run().losses(), rel=gpus.HALF_BOUND)


def test_in_half_precision_the_checks_still_find_a_fault_and_name_a_wrong_precision(project):
    project.keys |= {"model__kwargs": {"attn_implementation": "flash_attention_2"}}
    faulty = gpus.stand_in_and(partial(install_flash_attention, sees_padding=True))
    assert "generates one row at a time" in project.evaluate(before=faulty).output
    message = project.refusal("fp32", before=gpus.stand_in_and(install_flash_attention), precision="fp32")
    assert "only support fp16 and bf16" in message and "Check precision" in message


class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        return self.weight * F.rms_norm(hidden_states.float(), self.weight.shape, eps=self.variance_epsilon)


class WrongNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return self.weight * hidden_states


def serve_kernels(layer):
    """The hub has this one for RMSNorm, and no other."""

    def load(repository):
        if "RMSNorm" not in getattr(repository, "layer_name", ""):
            raise FileNotFoundError
        return layer

    kernels.LayerRepository.load = kernels.FuncRepository.load = load


@pytest.mark.slow
def test_kernels_from_the_hub_are_off_unless_asked_for_and_then_checked_and_recorded(project):
    project.keys |= {"train__max_steps": 2, "precision": "fp32"}
    right, wrong = (gpus.stand_in_and(partial(serve_kernels, layer)) for layer in (Norm, WrongNorm))
    plain = project.run("plain", before=wrong)
    assert plain.losses() == pytest.approx(project.run("cpu").losses(), abs=1e-5)
    assert "kernels" not in json.loads((plain.path / "run.json").read_text())["machine"]

    project.keys["model__kwargs"] = {"use_kernels": True}
    assert "With the hub's kernels, LlamaForCausalLM gives other logits" in project.refusal(before=wrong)
    assert "Cannot load the hub's kernels" in project.refusal(before=gpus.enter)
    run = project.run(before=right)
    assert "RMSNorm" in json.loads((run.path / "run.json").read_text())["machine"]["kernels"]
    assert run.losses() == pytest.approx(plain.losses(), abs=1e-4)


def lora_path(family):
    gpus.enter()
    return families_with_lora.check("causal", family)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("qwen3_moe", "packed"),
        ("phimoe", "packed"),
        ("llama4_text", "padded, whole logits"),
        ("mamba", "padded, generating row by row"),
        *(pytest.param(family, "packed", marks=pytest.mark.slow) for family in ("mixtral", "deepseek_v3")),
        *(pytest.param(family, "padded", marks=pytest.mark.slow) for family in ("falcon_h1", "nemotron_h")),
    ],
)
@pytest.mark.in_ci("mixtral-packed")
def test_default_lora_on_frozen_weights_in_bf16_gives_pefts_own_loss(tmp_path, family, path):
    assert Job(tmp_path, 1, lora_path, family).values == [path]


def test_default_lora_leaves_out_a_grouped_product_that_is_built_on_a_linear_layer(tmp_path):
    model, _ = families.build("causal", "deepseek_v4", tmp_path)
    ids = torch.arange(5, 9)[None]
    expected = model(ids).logits
    torch.testing.assert_close(add_lora(model, Lora(), "CAUSAL_LM", False)(ids).logits, expected)


def test_a_model_whose_layers_differ_gets_a_budget(tmp_path):
    model, _ = families.build("causal", "dots3_note_text", tmp_path)
    assert model.config.is_heterogeneous and budgets_for(model, 80 * 10**9, half=True, trains=True).train == 65_536


@pytest.mark.soak
def test_lora_on_experts_trains_sharded_in_bf16(project, model_folder):
    project.keys |= {
        "model__name": model_folder("mixtral"),
        "model__lora": {},
        "train__max_steps": 2,
        "train__lr": 1e-4,
    }
    run = project.run("sharded", 2, precision="bf16", train__shard=True)
    assert "Note" not in run.output.replace("Note: the model may never learn to stop", "")
    assert run.losses() == pytest.approx(project.run().losses(), rel=gpus.HALF_BOUND)


def test_a_lack_of_memory_is_not_held_against_the_model(project, accelerator, monkeypatch):
    def exhaust(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(packing.Packed, "attend", exhaust)
    with pytest.raises(torch.OutOfMemoryError):
        load_prepared(accelerator, project.load()[0])


def test_damaged_weights_are_named_as_such(project, accelerator):
    task, *_ = project.load()
    (model := task.load_model()).model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="weights are damaged"), evaluating(accelerator, model, task):
        pass


def test_in_fp32_the_tolerance_stays_strict_whatever_the_weights_type(project):
    task, *_ = project.load()
    model, own = task.load_model().bfloat16().eval(), torch.randn(3, 50)
    with stand_in(), torch.no_grad(), probing(model.cuda(), task.probe(model)) as tolerance:
        assert reproduces(lambda: own * 1.0001, own, tolerance) and not reproduces(lambda: own * 1.001, own, tolerance)


def in_half_precision_alone(family):
    probes._runs_in_fp32 = lambda model, inputs: False
    with pytest.raises(UserError, match="lets a token see those after it"):
        lora_path(family)


def test_in_half_precision_a_model_that_sees_a_little_of_the_answer_is_still_refused(tmp_path):
    assert Job(tmp_path, 1, in_half_precision_alone, "xlnet").wait().code == 0
