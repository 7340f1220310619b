"""One family of each kind against itself, and the start-up checks against faults. `make sweep` tries every family."""

import families
import plain
import pytest
import tiny
import torch
import transformers as tf
from harness import evaluating
from peft import AutoPeftModel
from transformers.masking_utils import causal_mask_function

from plainloop.errors import UserError
from plainloop.runners import attention, packing
from plainloop.runners.blocks import Blocks

LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LONGROPE = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("kind", "family", "changes", "path"),
    [
        ("causal", "mistral", {}, "packed"),  # Its rows are longer than its window.
        ("causal", "gemma3_text", {}, "packed"),
        ("causal", "qwen3_moe", {}, "packed"),
        ("causal", "phi3", LONGROPE, "packed"),
        ("causal", "lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "padded"),
        ("causal", "gpt_oss", {}, "padded"),
        ("tower", "gemma3", {}, "packed"),
        ("tower", "mistral3", {}, "packed"),
        ("tower", "qwen3_5", {}, "padded"),
        ("seq2seq", "m2m_100", {}, "padded"),
        ("classes", "roberta", {}, "unpadded, first token"),
        ("classes", "mistral", {}, "unpadded"),  # It has rotary positions and a window, and reads the last token.
        ("classes", "deberta-v2", {}, "padded, first token"),
        ("tags", "modernbert", {"local_attention": 8}, "unpadded"),
        ("classes", "fnet", {}, "row by row"),
        ("tags", "convbert", {}, "row by row"),
    ],
)
def test_a_family_gives_its_own_loss_gradient_and_predictions(kind, family, changes, path):
    assert families.check(kind, family, **changes) == path


def test_a_model_that_sees_the_answer_is_refused():
    with pytest.raises(UserError, match="lets a token see those after it"):
        families.check("causal", "bert", is_decoder=False)


def wrong_positions(patch):
    run = packing.run_in_layout
    patch.setattr(
        packing, "run_in_layout", lambda m, ids, at, layout: run(m, ids, torch.arange(at.numel()).view_as(at), layout)
    )


def wrong_windows(patch):
    make = packing.Packed.make_mask
    patch.setattr(packing.Packed, "make_mask", lambda s, **a: make(s, **a | {"mask_function": causal_mask_function}))


def wrong_windows_in_decoding(patch):
    make = packing.Continuation.make_mask
    patch.setattr(packing.Continuation, "make_mask", lambda self, **_: make(self, causal_mask_function))


def wrong_masks(patch):
    attend = attention._sdpa
    patch.setattr(packing.Packed, "attend", lambda _, *states, mask, **rest: attend(*states, None, **rest)[0])


def wrong_blocks(patch):
    attend = Blocks.attend

    def without_windows(self, query, key, value, mask, **rest):
        return attend(self, query, key, value, mask[..., :1, :1], **rest)

    patch.setattr(Blocks, "attend", without_windows)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fault", [None, wrong_positions, wrong_windows, wrong_windows_in_decoding, wrong_masks, wrong_blocks]
)
def test_the_start_up_check_finds_a_fault(project, model_folder, accelerator, monkeypatch, fault, dtype):
    """The window is longer than the check's rows, and a large bias hides differences from a plain norm."""
    task, *_ = project.load(model__name=model_folder("mixtral", sliding_window=100, initializer_range=0.1))
    model = task.load_model()
    model.lm_head.bias = torch.nn.Parameter(torch.full((model.config.vocab_size,), -100.0))
    if fault:
        fault(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16), evaluating(accelerator, model.to(dtype), task):
        assert task.runner_for(model).packed == (fault is None)
    assert model.config.sliding_window == 100 and {p.dtype for p in model.parameters()} == {dtype}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora"), [("gemma3", None), ("qwen3_5", {"r": 2})])
@pytest.mark.in_ci("gemma3-None")
def test_a_model_with_a_tower_trains_on_text_and_is_saved_whole(project, family, lora):
    own, tokenizer = families.build("tower", family, folder := project.folder / "model")
    (folder / "preprocessor_config.json").write_text('{"size": 7}')
    project.keys |= {"model__name": str(folder), "model__lora": lora, "train__max_steps": 2}
    run = project.run(processes=2, train__gradient_checkpointing=True)
    assert (run.path / "final/preprocessor_config.json").read_text() == '{"size": 7}'
    saved = (AutoPeftModel if lora else type(own)).from_pretrained(run.path / "final").eval()
    assert saved.num_parameters() >= own.num_parameters()
    assert run.scores()["loss"] == pytest.approx(plain.loss(saved, tokenizer, project.eval_rows).item(), abs=1e-5)
    again = project.evaluate("again", model__name=str(run.path / "checkpoints/step-000002"), model__lora=None)
    assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)


@pytest.mark.parametrize(("processes", "budget", "attention"), [(1, 640, "sdpa"), (3, 1, "sdpa"), (1, 640, "eager")])
def test_the_router_loss_is_transformers_own_for_each_row(project, model_folder, processes, budget, attention):
    folder = model_folder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    model, tokenizer = plain.load(folder)

    def loss_of(rows):
        total = count = 0
        for row in rows:
            prompt, answer = plain.prompt_ids(tokenizer, row), tokenizer(row["completion"] + "<|im_end|>")["input_ids"]
            output = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer]))
            total, count = total + output.loss * len(answer), count + len(answer)
        return total / count

    keys = {"model__name": folder, "train__max_steps": 3, "model__kwargs": {"attn_implementation": attention}}
    run = project.run(processes=processes, train__max_batch_tokens=budget, **keys | plain.CONSTANT)
    plain.assert_same_training(run, plain.train(project, model, loss_of, 3, **keys))
    assert run.lines("train")[0]["router_loss"] > 0.5


def translator(folder, family):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz"]
    if family == "nllb":
        tokenizer = tf.NllbTokenizer({token: number for number, token in enumerate(letters)}, [])
    else:
        tokenizer = getattr(tf, family)(vocab=[(token, -1.0) for token in letters])
    ids = {"vocab_size": len(tokenizer), "decoder_start_token_id": None if family == "MBartTokenizer" else 2}
    config = tf.AutoConfig.for_model("m2m_100" if family == "nllb" else "mbart", **tiny.BART | ids)
    config.encoder_layerdrop = config.decoder_layerdrop = config.attention_dropout = 0.0
    torch.manual_seed(0)
    tf.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("family", "source", "target"),
    [("nllb", "fra_Latn", "deu_Latn"), ("MBartTokenizer", "fr_XX", "de_DE"), ("MBart50Tokenizer", "fr_XX", "de_DE")],
)
def test_a_translation_model_is_told_its_languages(project, family, source, target):
    translator(folder := project.folder / "model", family)
    rows = [{"source": "le chat", "target": "die katze"}, {"source": "oui", "target": "ja"}]
    project.keys |= {"task": "seq2seq", "model__name": str(folder), "eval__metrics": ["exact_match"]}
    project.keys |= dict.fromkeys(["data__train", "data__eval"], project.write("pairs", rows))
    assert "model.source_language" in project.refusal()
    assert f"mean '{target}'" in project.refusal(model__source_language=source, model__target_language=target + "x")
    keys = {"model__source_language": source, "model__target_language": target, "train__lr": 0.01}
    run = project.run(train__max_steps=60, **keys)
    assert run.scores()["exact_match"] == 1

    model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder, src_lang=source, tgt_lang=target)
    inputs = [tokenizer(row["source"], text_target=row["target"], return_tensors="pt") for row in rows]
    total = sum(model(**row).loss.item() * row["labels"].numel() for row in inputs)
    assert run.lines("eval")[0]["loss"] == pytest.approx(total / sum(row["labels"].numel() for row in inputs), abs=1e-4)
    model, tokenizer = plain.load(run.path / "final", tf.AutoModelForSeq2SeqLM)
    output = model.generate(**tokenizer("le chat", return_tensors="pt"), max_new_tokens=20)[0]
    assert tokenizer.decode(output, skip_special_tokens=True) == "die katze" and target in tokenizer.decode(output)
    assert project.evaluate("again", model__name=str(run.path / "final")).scores()["exact_match"] == 1
