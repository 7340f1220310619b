"""Faults that showed only when features met, or in a sequence of commands. test_pairs.py searches for more."""

import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import faults
import peft
import plain
import pytest
import tiny
import torch
from harness import load_prepared
from hypothesis import given
from hypothesis import strategies as st
from test_recipes import pairs  # noqa: F401
from test_saved_models import rows_for
from test_tasks import use
from torch.utils.flop_counter import FlopCounterMode

from plainloop.batch import Batch
from plainloop.config import Config, Data, RunConfig
from plainloop.data.sources import mix, open_source, open_sources
from plainloop.data.split import split_sources
from plainloop.errors import UserError
from plainloop.runners.blocks import Blocks
from plainloop.runners.packing import pack
from plainloop.storage.files import saving

FREEZE = {"task": "recipes.freeze.Freeze", "task_options": {"frozen": ["*.layers.0.*"]}}
TWO_STEPS = {"train__max_steps": 2}


def score_of(project, folder, name="again", **keys):
    return project.evaluate(name, model__name=str(folder), **keys).scores()


@pytest.mark.slow
@pytest.mark.usefixtures("pairs")
@pytest.mark.parametrize("keys", [{}, {"model__lora": {"r": 2}}])
def test_dpo_with_gradient_checkpointing(project, keys):
    run = project.run(**keys, **TWO_STEPS, train__gradient_checkpointing=True)
    assert run.losses() == pytest.approx(project.run("without", **keys, **TWO_STEPS).losses(), abs=1e-5)


@pytest.mark.slow
def test_frozen_layers_under_lora_are_saved_when_sharded_and_when_trained_on(project):
    first = project.run("first", model__lora={"r": 2}, **TWO_STEPS)
    run = project.run("run", 2, model__name=str(first.path / "final"), train__shard=True, **FREEZE, **TWO_STEPS)
    for folder in ("final", "checkpoints/step-000002"):
        found = score_of(project, run.path / folder, folder[:5])
        assert found["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)


def test_only_a_full_disk_is_blamed_on_a_full_disk(tmp_path):
    def fail_with(error):
        with saving(tmp_path / "file"):
            raise error

    with pytest.raises(RuntimeError, match="invalid storage"):
        fail_with(RuntimeError("invalid storage"))
    for error, advice in ((OSError(28, "No space left on device"), "Free some"), (OSError(36, "Too long"), "Mend")):
        with pytest.raises(UserError, match=advice):
            fail_with(error)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_tokens_are_added_to_an_adapter_on_the_embeddings(project, model_folder, kind):
    lora = {"r": 2, "target_modules": ["embed_tokens", "lm_head", "q_proj"]}
    first = project.run("first", model__name=model_folder(kind), model__lora=lora, **TWO_STEPS)
    run = project.run(model__name=str(first.path / "final"), model__add_tokens=["the cat", " dog "], **TWO_STEPS)
    for folder in ("final", "checkpoints/step-000002"):
        found = score_of(project, run.path / folder, folder[:5])
        assert found["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)


def with_two_more_tokens(folder):
    model, tokenizer = plain.load(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_plain_adapter_with_added_tokens_and_whole_modules(project, model_folder, kind):
    model, tokenizer = with_two_more_tokens(model_folder(kind))
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "embed_tokens"])
    model = peft.get_peft_model(model, settings)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    for part in (model, tokenizer):
        part.save_pretrained(project.folder / "adapter")
    run = project.run(model__name=str(project.folder / "adapter"), model__add_tokens=["<more>"], **TWO_STEPS)
    assert score_of(project, run.path / "final")["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)
    wanted = plain.loss(model, tokenizer, project.eval_rows).item()
    assert score_of(project, project.folder / "adapter", "first")["loss"] == pytest.approx(wanted, abs=1e-5)


def test_an_adapter_that_lacks_a_weight_is_still_refused(project):
    from safetensors.torch import save_file

    run = project.run(model__lora={"r": 2}, train__max_steps=1)
    save_file(dict(list(run.weights().items())[1:]), project.folder / "less")
    (project.folder / "less").replace(run.path / "final/adapter_model.safetensors")
    assert "does not load onto its base" in project.refusal("again", model__name=str(run.path / "final"))


def test_a_teacher_may_have_more_tokens(project, model_folder):
    teacher, tokenizer = with_two_more_tokens(model_folder("qwen3"))
    for part in (teacher, tokenizer):
        part.save_pretrained(project.folder / "teacher")
    scores = project.evaluate(task="recipes.distill.Distill", task_options={"teacher": "teacher"}).scores()
    student, _ = plain.load(project.keys["model__name"])
    ours, theirs = (plain.all_logits_and_targets(m, tokenizer, project.eval_rows)[0] for m in (student, teacher))
    wanted = torch.nn.functional.kl_div(ours.log_softmax(-1), theirs[:, :-2].softmax(-1), reduction="batchmean")
    assert scores["kl"] == pytest.approx(wanted.item(), abs=1e-4)


@pytest.mark.usefixtures("pairs")
@pytest.mark.slow
def test_a_dpo_model_is_evaluated_against_its_reference(project):
    base = project.keys["model__name"]
    run = project.run(**TWO_STEPS)
    project.keys["model__name"] = str(run.path / "final")
    logged = pytest.approx(run.scores()["margin"], abs=1e-5)
    assert project.evaluate("again").scores()["margin"] == logged != 0
    assert project.run("on", **TWO_STEPS).lines("eval")[0]["margin"] == pytest.approx(0, abs=1e-5)
    named = project.run("named", **TWO_STEPS, task_options__reference=base)
    assert named.lines("eval")[0]["margin"] == logged
    assert score_of(project, named.path / "final", "last")["margin"] == pytest.approx(
        named.scores()["margin"], abs=1e-5
    )
    assert "compared with itself" in project.evaluate("base", model__name=base).output


@pytest.mark.usefixtures("pairs")
@pytest.mark.parametrize("kind", ["llama", "falcon"])
def test_dpo_turns_attention_dropout_off(project, model_folder, monkeypatch, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_dropout": 0.5}
    monkeypatch.setitem(tiny.KINDS, "falcon", (tiny.KINDS["llama"][0], sizes))
    run = project.run(model__name=model_folder(kind, attention_dropout=0.5), train__max_steps=1)
    assert run.lines("train")[0]["margin"] == pytest.approx(0, abs=1e-5)
    saved = json.loads((run.path / "final/config.json").read_text())["attention_dropout"]
    assert (saved, "from its config" in run.output) == ((0.5, False) if kind == "llama" else (0, True))


STYLED = {"model__chat_template": "{{ style }}" + tiny.CHATML, "model__chat_template_kwargs": {"style": "the dog"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [STYLED, STYLED | {"model__lora": {"r": 2}}, {"model__max_length": 30, "data__too_long": "truncate"}]
)
def test_a_saved_folder_remembers_what_the_model_was_given(project, keys):
    run = project.run(**keys, train__max_steps=1)
    again = project.evaluate("again", model__name=str(run.path / "final"))
    assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5) and "As in the run" in again.output
    task, *_ = project.load(model__name=str(run.path / "final"), model__chat_template_kwargs={"style": "a"})
    assert task.max_length == 256 and task.config.model.chat_template_kwargs == {"style": "a"}


@pytest.mark.slow
def test_a_saved_whisper_remembers_its_language(project, model_folder):
    folder = Path(shutil.copytree(model_folder("whisper"), project.folder / "whisper"))
    settings = json.loads((folder / "generation_config.json").read_text())
    settings |= {"is_multilingual": True, "lang_to_id": {"<|en|>": 10, "<|fr|>": 11}, "task_to_id": {"transcribe": 12}}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"_from_model_config": False}))
    use(project, rows_for("speech", project), task="speech", model__name=str(folder), eval__metrics=[])
    run = project.run(model__language="fr", train__max_steps=1)
    logged = pytest.approx(run.scores()["loss"], abs=1e-5)
    assert score_of(project, run.path / "final")["loss"] == logged
    english = project.evaluate("english", model__name=str(run.path / "final"), model__language="en")
    assert english.scores()["loss"] != logged and "saved for the language fr" in english.output


def test_every_key_of_the_model_is_known_to_be_saved():
    """A new key must be added here, once a saved folder is known to keep it."""
    kept_by = {
        "plainloop_config.json": "max_length chat_template_kwargs language",
        "the tokenizer": "chat_template add_tokens source_language target_language",
        "the model's files": "name kwargs labels lora quantize",
        "the processor": "processor_kwargs",
    }
    assert set(" ".join(kept_by.values()).split()) == set(vars(Config().model))


@pytest.mark.usefixtures("pairs")
@pytest.mark.slow
def test_an_adapter_finds_its_base_and_its_reference_after_the_project_has_moved(project):
    shutil.copytree(project.keys["model__name"], project.folder / "old/models/base")
    project.keys |= {"model__name": "models/base", "model__lora": {"r": 2}, "checkpoint__every": 1} | TWO_STEPS
    run = project.run("old/runs/a", before=faults.in_folder(project.folder / "old"))
    logged = run.scores()["margin"]
    project.keys["model__name"] = "runs/a/final"
    project.run("old/runs/b", before=faults.in_folder(project.folder / "old"))
    (project.folder / "old").rename(project.folder / "new")
    assert score_of(project, project.folder / "new/runs/a/final")["margin"] == pytest.approx(logged, abs=1e-5)
    extended = project.run("new/runs/b", before=faults.in_folder(project.folder / "new"), train__max_steps=3)
    assert "Resuming from" in extended.output
    (project.folder / "new/models/base/model.safetensors").write_bytes(b"another model")
    assert "which is gone" in project.refusal("gone", model__name="new/runs/a/final")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["final", "best", "checkpoints", "checkpoints/step-000002", "predictions"])
def test_nothing_is_deleted_through_a_link(project, name):
    project.keys |= {"checkpoint__every": 1, "checkpoint__keep": 1, "eval__every": 1}
    run = project.run(**TWO_STEPS)
    away = (run.path / name).rename(project.folder / "away")
    (run.path / name).symlink_to(away)
    before = {file: file.read_bytes() for file in away.rglob("*") if file.is_file()}
    assert len(project.run(train__max_steps=5).losses()) == 5
    if not (run.path / name).is_symlink():
        shutil.rmtree(run.path / name)
        (run.path / name).symlink_to(away)
    assert len(project.run(train__max_steps=1, extra=["--overwrite"]).losses()) == 1
    assert before and all(file.read_bytes() == content for file, content in before.items())
    assert not (run.path / name).is_symlink() and not list(run.path.glob(".*.old"))


def shorten_the_evaluation_file(model):
    file = Path("eval.jsonl")
    file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_streamed_evaluation_file_that_is_edited_stops_the_run(project, processes):
    project.keys |= {"data__streaming": True, "train__max_steps": 3, "eval__every": 1}
    edit = faults.at_step(2, shorten_the_evaluation_file, rank=0)
    assert "its rows are not those" in project.refusal("run", processes, before=edit)
    assert not (project.folder / "run/predictions/eval/step-000002.jsonl").exists()
    project.write("eval", project.eval_rows)
    assert [line["examples"] for line in project.run().lines("eval")] == [11] * 4


@pytest.mark.parametrize("streaming", [False, True])
def test_an_evaluation_map_that_is_edited_stops_a_resume(project, streaming):
    project.keys |= {"data__eval": {"eval": {"path": "eval.jsonl", "map": "maps.shape"}}, "data__streaming": streaming}
    project.module("maps", "def shape(row): return row")
    project.run(**TWO_STEPS)
    project.module("maps", "def shape(row): return row | {'completion': 'a'}")
    assert "its rows are not those" in project.refusal(train__max_steps=3)
    project.module("maps", "def shape(row): return dict(row)")
    assert len(project.run(train__max_steps=3).losses()) == 3


MAPS = """
import random
seen, own = set(), random.Random()

def first_sight(row):
    with open("calls", "a") as calls:
        calls.write(".")
    if row["prompt"] not in seen:
        seen.add(row["prompt"])
        return row | {"draw": own.random()}

def drawing(row):
    return row | {"draw": random.random()}
"""


def sides(project, **keys):
    train, sets = open_sources(RunConfig.of(project.config(data__eval={}, data__eval_fraction=0.3, **keys)), [])
    return [row.data["prompt"] for row in train], [row.data["prompt"] for row in sets["heldout"]]


@pytest.mark.parametrize(("function", "streaming"), [("first_sight", False), ("drawing", False), ("drawing", True)])
def test_a_map_with_state_or_chance_puts_each_row_on_one_side(project, monkeypatch, function, streaming):
    project.module("maps", MAPS)
    monkeypatch.chdir(project.folder)
    monkeypatch.setitem(sys.modules, "maps", module := type(sys)("maps"))
    vars(module).update(runpy.run_path("maps.py"))
    source = {"path": "train.jsonl", "map": f"maps.{function}"}
    train, held = sides(project, data__train=source, data__streaming=streaming)
    assert held and sorted(train + held) == sorted(row["prompt"] for row in project.train_rows)


@pytest.mark.slow
def test_a_map_runs_once_for_all_ranks_and_a_resume(project):
    project.module("maps", MAPS)
    project.keys |= {"data__train": {"path": "train.jsonl", "map": "maps.first_sight"}, "data__eval_fraction": 0.3}
    faults.time.sleep(1.1)  # Else the module might have been written after the ranks loaded it.
    project.run("run", 2, **TWO_STEPS)
    assert len(project.run("run", 2, train__max_steps=3).losses()) == 3
    assert len((project.folder / "calls").read_text()) == len(project.train_rows)
    assert "Turn data.streaming off" in project.refusal("stream", data__streaming=True, **TWO_STEPS)


def overlapping(project):
    rows = tiny.chat_rows(60, seed=3)
    return [project.write("one", rows[:8]), project.write("other", rows[::-1])]


def test_in_a_mix_copies_of_a_row_land_on_one_side(project):
    files = overlapping(project)
    for seed in range(10):
        train, held = sides(project, data__train=files, seed=seed)
        assert len(train + held) == 68 and not set(train) & set(held)


def test_a_released_run_keeps_its_split(project):
    config = RunConfig.of(
        project.config(data__train=overlapping(project), data__eval={}, data__eval_fraction=0.3, seed=1)
    )
    each = [split_sources([open_source(source, config, [])], 0.3, 1)[0][1] for source in config.data.train_sources]
    resumed = replace(config, earlier_run={"data": {"data.eval.heldout": mix(each).fingerprint}})
    assert open_sources(resumed, [])[1]["heldout"].fingerprint == mix(each).fingerprint
    assert open_sources(config, [])[1]["heldout"].fingerprint != mix(each).fingerprint


@pytest.mark.parametrize(
    ("fraction", "streaming", "words"), [(0.99, False, "leaves no row"), (1e-9, True, "holds out no row")]
)
def test_an_empty_side_is_blamed_on_the_fraction(project, fraction, streaming, words):
    with pytest.raises(UserError, match=f"data.eval_fraction: .* {words}"):
        project.load(data__eval_fraction=fraction, data__streaming=streaming)
    (project.folder / "empty.jsonl").touch()
    with pytest.raises(UserError, match="it has no rows"):
        project.load(data__train=str(project.folder / "empty.jsonl"), data__eval_fraction=0.5)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"eval__generate__repetition_penalty": ".nan"}, "repetition_penalty is NaN"),
        ({"model__lora": "{alpha: 0}"}, "model.lora.alpha is 0.0; it must be above 0"),
        ({"model__lora": {"r": 10**9}}, "model.lora.r is 1000000000; it must be at least 1 and at most"),
        ({"model__lora__r": "1e9"}, "model.lora"),
        ({"train__lr": ".inf"}, "train.lr is inf"),
        ({"seed": 10**30}, "too large"),
        ({"model__kwargs": "{rope_theta: .nan}"}, "model.kwargs.rope_theta is NaN"),
        (FREEZE | {"task_options": {"rates": {"*": -1}}}, r"task_options.rates.\* is -1"),
        ({"task": "recipes.dpo.Preference", "task_options": {"beta": 0}}, "task_options.beta is 0"),
    ],
)
def test_a_value_that_makes_no_sense_is_refused(project, keys, words):
    with pytest.raises(UserError, match=words):
        project.load(**keys)


def test_every_number_in_the_config_has_limits():
    from dataclasses import fields, is_dataclass

    from plainloop import config

    for section in filter(is_dataclass, vars(config).values()):
        for field in fields(section):
            assert field.type not in (int, float, int | None, float | None) or field.metadata["limits"], field.name
    assert Data().eval_fraction == 0


def test_a_target_module_that_matches_nothing_gets_a_note(project, capsys):
    task, *_ = project.load(model__lora={"target_modules": ["q_proj", "v_porj"]})
    task.load_model()
    said = capsys.readouterr().out
    assert "'v_porj' matches no layer" in said and "Did you mean 'v_proj'" in said and "'q_proj' matches" not in said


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


def test_an_evaluation_without_the_options_of_the_run_says_so(project):
    reward = {"reward": "my_metrics.output_letters", "samples": 2, "max_new_tokens": 2}
    keys = {"task": "recipes.grpo.GRPO", "task_options": reward}
    project.run(train__max_steps=1, **keys)
    assert "trained as recipes.grpo.GRPO" in project.evaluate("bare", model__name="run/final").output
    assert "trained as" not in project.evaluate("same", model__name="run/final", **keys).output
