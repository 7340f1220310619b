"""model.quantize, against a plain loop of peft and bitsandbytes."""

import runpy

import peft
import plain
import pytest
import torch
import transformers as tf
from harness import write_blocks

from plainloop.rng import seed_everything

QLORA = {"model__quantize": "nf4", "model__lora": {"r": 2, "merge": True}}


def load_in_4_bits(folder, auto_class=tf.AutoModelForCausalLM):
    """In training mode, where bitsandbytes computes in fp32 on every CPU. These models have no dropout."""
    settings = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = auto_class.from_pretrained(folder, quantization_config=settings, dtype=torch.float32)
    return model.train(), tf.AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "processes"), [("qwen3", 1), ("gpt2", 2)])
@pytest.mark.in_ci("qwen3-1")
def test_qlora_is_the_plain_loop_and_every_saved_model_gives_its_score(project, model_folder, kind, processes):
    project.keys |= plain.CONSTANT | {"model__name": model_folder(kind), "eval__generate__always": True}
    project.keys |= {"eval__generate__max_new_tokens": 4, "train__gradient_checkpointing": processes > 1}
    run = project.run(processes=processes, eval__every=2, **QLORA)
    seed_everything(0)
    model, tokenizer = load_in_4_bits(project.keys["model__name"])
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=32, target_modules="all-linear"))
    plain.assert_same_training(run, plain.train(project, model, lambda rows: plain.loss(model, tokenizer, rows), 5))
    assert run.scores()["loss"] == pytest.approx(plain.loss(model, tokenizer, project.eval_rows).item(), abs=1e-4)
    merged = plain.load(run.path / "merged")
    assert plain.loss(*merged, project.eval_rows).item() == pytest.approx(run.scores()["loss"], abs=1e-4)
    assert run.texts() == [plain.generate(*merged, row, 4) for row in project.eval_rows]
    write_blocks("docs/checkpoints.md", project.folder)
    theirs = runpy.run_path(project.folder / "load_adapter.py")["load_adapter"](
        tf.AutoModelForCausalLM, run.path / "final"
    )
    assert plain.loss(theirs.train(), tokenizer, project.eval_rows).item() == pytest.approx(
        run.scores()["loss"], abs=1e-4
    )
    for name in ("final", "checkpoints/step-000005"):
        again = project.evaluate(name[:5], model__name=str(run.path / name))
        assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)
    assert "padded" not in run.output and "chunked head" not in run.output


@pytest.mark.slow
def test_without_lora_it_evaluates_and_a_stored_one_loads_too(project):
    model, tokenizer = load_in_4_bits(project.keys["model__name"])
    for part in (model, tokenizer):
        part.save_pretrained(stored := str(project.folder / "stored"))
    loss = plain.loss(model, tokenizer, project.eval_rows).item()
    assert abs(loss - plain.loss(*plain.load(project.keys["model__name"]), project.eval_rows).item()) > 1e-3
    for name, keys in {"asked": {"model__quantize": "nf4"}, "found": {"model__name": stored}}.items():
        assert project.evaluate(name, **keys).scores()["loss"] == pytest.approx(loss, abs=1e-4)
        assert "model.lora" in project.refusal(f"{name} to train", **keys)
    assert "model.lora" in project.refusal("checked", extra=["--check"], model__quantize="nf4")
    first, second = project.run("first", **QLORA), project.run("second", model__name=stored, **QLORA)
    assert first.losses() == pytest.approx(second.losses(), abs=1e-5)
    for name in ("final", "merged"):
        again = project.evaluate(name, model__name=str(second.path / name))
        assert again.scores()["loss"] == pytest.approx(second.scores()["loss"], abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.slow
@pytest.mark.in_ci("bert")
def test_a_new_head_is_trained_whole(project, model_folder, kind):
    project.keys |= {"task": "classification", "data__columns": {"text": "prompt", "label": "kind"}}
    run = project.run(model__name=model_folder(kind), **QLORA)
    for name in ("final", "merged"):
        again = project.evaluate(name, model__name=str(run.path / name))
        assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-4)
    further = project.run("further", model__name=str(run.path / "merged"), **QLORA)  # Now the head is not new.
    again = project.evaluate("again", model__name=str(further.path / "final"))
    assert again.scores()["loss"] == pytest.approx(further.scores()["loss"], abs=1e-4)


@pytest.mark.slow
def test_bf16_stays_near_fp32_and_keeps_its_fast_paths(project):
    project.keys |= QLORA | {"train__lr": 1e-4}
    half = project.run(precision="bf16")
    assert half.losses() == pytest.approx(project.run("whole").losses(), rel=0.02)
    assert "padded" not in half.output and "chunked head" not in half.output
