"""A law: any folder that we save, given as model.name, gives the score that was logged for it."""

import json
import runpy
from pathlib import Path

import peft
import plain
import pytest
import tiny
import torch
from harness import ROOT, Job, Results, load_prepared, write_blocks
from task_rows import MODELS, rows_for, use_for_both

import train
from eval_loop import evaluate
from plainloop.arguments import parse_arguments
from plainloop.config import updated
from plainloop.data.sets import load_sets
from plainloop.errors import UserError
from plainloop.tasks import load_task
from report import report

pytestmark = pytest.mark.slow
CLASSES = {"causal_lm": "CausalLM", "seq2seq": "Seq2Seq", "classification": "Classification", "speech": "Speech"}
CLASSES |= {"token_classification": "TokenClassification", "multimodal": "Multimodal"}
LORA = {"model__lora": {"r": 2, "merge": True}}
VARIANTS = {"whole": {}, "lora": LORA, "lora-tokens": LORA | {"model__add_tokens": ["the cat"]}}
VARIANTS["frozen-tokens"] = {"task": "frozen.Frozen", "model__add_tokens": ["the cat"]}
FROZEN = """
from plainloop.tasks.{task} import {name}

class Frozen({name}):
    def load_model(self, *arguments):
        model = super().load_model(*arguments)
        for parameter in list(model.parameters())[::2]:
            parameter.requires_grad = False
        return model
"""


def load_plainly(task, folder):
    """As the docs say to, with nothing of ours."""
    if not (folder / "adapter_config.json").exists():
        return task.auto_class.from_pretrained(folder)
    return runpy.run_path("load_adapter.py")["load_adapter"](task.auto_class, folder)


def score_every_folder(first, later):
    """For each folder: its loss through us, through plain transformers or peft, and at step 0 of training on it."""
    assert train.main(first) == 0
    run, losses = Path("run"), {}
    for folder in [
        *run.glob("checkpoints/*"),
        *filter(Path.exists, (run / name for name in ("final", "best", "merged"))),
    ]:
        config = parse_arguments([*later, f"--model.name={folder}", f"--output_dir=on-{folder.name}"]).config
        accelerator, task = train.start_processes(config), load_task(config)
        data = load_sets(task)[1]["eval"]
        models = [load_prepared(accelerator, task)] + ([] if "step" in folder.name else [load_plainly(task, folder)])
        losses[folder.name] = [
            evaluate(accelerator, model, task, data, generate=False).scores["loss"] for model in models
        ]
        if folder.name in ("final", "step-000001"):
            assert train.train(config) == 0
            on = [line for line in Results(config.output_dir).lines("eval") if not line["group"]]
            assert on[1]["loss"] != on[0]["loss"]
            config = updated(config, {"model.name": f"{config.output_dir}/final"})
            data = load_sets(task := load_task(config))[1]["eval"]
            again = evaluate(accelerator, load_prepared(accelerator, task), task, data, generate=False)
            assert again.scores["loss"] == pytest.approx(on[1]["loss"], abs=1e-5)
            losses[folder.name].append(on[0]["loss"])
    return losses


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("task", MODELS)
@pytest.mark.in_ci(
    "causal_lm-lora-tokens",
    "causal_lm-frozen-tokens",
    "seq2seq-lora",
    "token_classification-whole",
    "speech-whole",
)
def test_every_folder_gives_its_logged_score(project, model_folder, task, variant):
    name = model_folder(MODELS[task]) if MODELS[task] else str(ROOT / "samples/tiny-audio-chat")
    use_for_both(project, rows_for(task, project), task=task, model__name=name, eval__metrics=[])
    write_blocks("docs/checkpoints.md", project.folder)
    project.module("frozen", FROZEN.format(task=task, name=CLASSES[task]))
    first = project.flags(train__max_steps=2, eval__every=1, checkpoint__every=1, **VARIANTS[variant])
    [losses] = Job(project.folder, 1, score_every_folder, first, project.flags(seed=1, train__max_steps=1)).values
    logged = [line["loss"] for line in Results(project.folder / "run").lines("eval") if not line["group"]]
    expected = {"step-000001": logged[1], "step-000002": logged[2], "final": logged[2], "best": min(logged)}
    expected |= {"merged": logged[2]} if "lora" in variant else {}
    assert losses.keys() == expected.keys() and len(set(logged)) == 3
    for folder, found in losses.items():
        assert found == pytest.approx([expected[folder]] * len(found), abs=1e-5), folder


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
@pytest.mark.in_ci("lm_head")
def test_merging_lora_on_a_tied_layer(project, model_folder, layer):
    lora = {"r": 2, "merge": True, "target_modules": [layer, "q_proj"]}
    run = project.run(processes=2, model__name=model_folder("qwen3"), model__lora=lora, train__lr=0.03)
    for model, tokenizer in (
        plain.load(run.path / "merged"),
        plain.load(run.path / "final", peft.AutoPeftModelForCausalLM),
    ):
        assert plain.loss(model, tokenizer, project.eval_rows).item() == pytest.approx(run.scores()["loss"], abs=1e-5)


def test_a_lora_classifier_keeps_its_label_names(project, model_folder):
    use_for_both(project, project.train_rows, task="classification", data__columns={"text": "prompt", "label": "kind"})
    run = project.run(model__name=model_folder("deberta-v2"), model__labels=["c", "a", "b"], **LORA)
    again = project.evaluate("again", 2, model__name=str(run.path / "final"), seed=3)
    assert again.texts() == run.texts() and again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)


ADAPTERS = {
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    "ia3": lambda: peft.IA3Config(),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    "prefix": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.in_ci("dora", "prefix")
def test_someone_elses_adapter_is_evaluated_as_it_is_and_trained_further(project, kind):
    """Its folder has no tokenizer and no config."""
    base, tokenizer = plain.load(project.keys["model__name"])
    torch.manual_seed(0)
    model = peft.get_peft_model(base, ADAPTERS[kind]()).eval()
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder := project.folder / "adapter")
    keys = {"eval__generate__always": True, "eval__generate__max_new_tokens": 3}
    run = project.run(processes=2, model__name=str(folder), **keys)
    trained, _ = plain.load(run.path / "final", peft.AutoPeftModelForCausalLM)
    losses = [plain.loss(m, tokenizer, project.eval_rows).item() for m in (model, trained)]
    assert [line["loss"] for line in run.lines("eval")] == pytest.approx(losses, abs=1e-5) and losses[0] != losses[1]
    assert run.texts() == [plain.generate(trained, tokenizer, row, 3) for row in project.eval_rows]


def test_an_adapter_that_does_not_fit_its_base_is_refused(project, model_folder):
    folder = project.run(model__lora={"r": 2}).path / "final"
    for name in ("base_config.json", "base_weights_config.json"):
        (folder / name).unlink()
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings |= {"base_model_name_or_path": model_folder("llama", num_hidden_layers=3), "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    assert "does not load onto its base model" in project.refusal("again", model__name=str(folder))


def test_lora_says_when_it_cannot_teach_the_end_of_turn(project, model_folder):
    note = "may never learn to stop"
    assert note in project.run(**LORA).output
    assert note not in project.run("rows", model__add_tokens=["<|im_end|>"], **LORA).output
    assert note not in project.run("chat", model__name=model_folder("llama", eos_token_id=2), **LORA).output


@pytest.mark.soak
def test_with_many_classes_a_metric_gets_every_probability_and_the_file_the_likeliest(project, model_folder):
    project.module("every", "def classes(record):\n    return len(record.values['probabilities'])\n\nagain = classes")
    use_for_both(
        project,
        [{"text": row["prompt"], "label": n} for n, row in enumerate(tiny.chat_rows(300))],
        task="classification",
    )
    run = project.evaluate(
        processes=2, model__name=model_folder("bert"), model__labels=list(range(2000)), eval__metrics=["every.classes"]
    )
    assert run.scores()["classes"] == 2000 and run.scores()["examples"] == 300
    for line in run.predictions():
        assert len(kept := line["values"]["probabilities"]) == 10 and next(iter(kept)) == line["prediction"]
    report([run.path], ["accuracy"], [])
    assert Results(run.path / "rescored").scores()["classes"] == 2000
    with pytest.raises(UserError, match="only the likeliest were stored"):
        report([run.path], ["every.again"], [])


@pytest.mark.parametrize("lora", [None, {"r": 2, "merge": True}])
@pytest.mark.in_ci("lora1")
def test_a_parameter_that_a_task_adds_is_saved_and_loaded(project, lora):
    code = """
        import torch
        from plainloop.tasks.causal_lm import CausalLM

        class Shifted(CausalLM):
            def load_model(self, frozen_dtype):
                model = super().load_model(frozen_dtype)
                model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.lm_head.out_features))
                model.shift = torch.nn.Parameter(torch.zeros(()))
                return model

            def score(self, model, batch):
                scores = super().score(model, batch)
                scores.loss = scores.loss + (model.shift - 3) ** 2
                return scores
    """
    project.module("mine", code)
    run = project.run(task="mine.Shifted", model__lora=lora)
    for number, name in enumerate(["final", "checkpoints/step-000005", *["merged"] * bool(lora)]):
        again = project.evaluate(f"again{number}", task="mine.Shifted", model__name=str(run.path / name))
        assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)
    assert (
        "a parameter shift, which this task lacks"
        in project.evaluate("plain", model__name=str(run.path / "final")).output
    )


def test_an_adapter_is_refused_when_its_base_has_changed(project):
    base = project.run("base", train__max_steps=1)
    adapter = project.run("adapter", model__name=str(base.path / "final"), model__lora={"r": 2}, train__max_steps=1)
    assert "has changed" not in project.evaluate("same", model__name=str(adapter.path / "final")).output
    project.run("base", train__max_steps=2)
    assert "has changed since the adapter" in project.refusal("other", model__name=str(adapter.path / "final"))
