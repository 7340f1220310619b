"""`fit` is the command's run from Python; and what a run saves is ready to share."""

import atexit
import json
import math
import pickle
import pickletools
import re
import shutil
import sys
import weakref
from contextlib import chdir
from dataclasses import asdict

import datasets
import nbclient
import nbformat
import pandas
import plain
import pytest
import tiny
import torch
import transformers
from cases import use_case
from harness import ROOT, Job, Results
from huggingface_hub import ModelCard

from eval_loop import evaluate
from metrics import Metric
from plainloop.config import updated
from plainloop.data.sets import load_sets
from plainloop.errors import UserError
from plainloop.tasks import load_task
from plainloop.tasks.causal_lm import CausalLM
from report import report
from train import fit, start_processes, train


def in_a_process(project, function, processes=1):
    """`fit` changes the process's settings, as a run does."""
    return Job(project.folder, processes, function, project).values[0]


def bare(project, name="fitted", **keys):
    return project.config(name=name, **{"data__train": None, "data__eval": {}} | keys)


def fit_and_pickle(project):
    model = fit(project.config(train__max_steps=1, train__gradient_checkpointing=True)).model
    named = {value for _, value, _ in pickletools.genops(pickle.dumps(model)) if isinstance(value, str)}
    return named, model.config._attn_implementation, model.is_gradient_checkpointing


@pytest.mark.slow
@pytest.mark.parametrize("case", ["causal_lm", "classification"])
def test_the_model_that_comes_back_holds_nothing_of_ours(project, model_folder, case):
    use_case(project, model_folder, case)
    named, attention, is_checkpointed = in_a_process(project, fit_and_pickle)
    assert not [name for name in named if name.startswith("plainloop.")]
    assert "torch.nn.modules.linear" in named and attention == "sdpa" and not is_checkpointed


def fit_each_kind_of_rows(project):
    for name, kind in (("list", list), ("dataset", datasets.Dataset.from_list), ("frame", pandas.DataFrame)):
        config = bare(project, name, train__epochs=2)
        result = fit(config, kind(project.train_rows), {"eval": kind(project.eval_rows)})
    assert config == bare(project, name, train__epochs=2)
    return result.scores, repr(result), plain.loss(result.model, result.tokenizer, project.eval_rows).item()


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.in_ci("2")
def test_fit_on_rows_equals_the_command_on_a_file(project, processes):
    run = project.run(train__epochs=2)
    scores, shown, loss = in_a_process(project, fit_each_kind_of_rows, processes)
    for name in ("list", "dataset", "frame"):
        assert Results(project.folder / name).losses() == pytest.approx(run.losses(), abs=1e-5 * (processes - 1))
    assert [scores["eval_eval_loss"], loss] == pytest.approx([run.scores()["loss"]] * 2, abs=1e-5)
    assert shown.startswith("Training helped")


def fit_and_exit(project):
    atexit._clear()  # Those of the process that this one was forked from.
    result = fit(project.config(train__max_steps=1))
    group = weakref.ref(torch.distributed.group.WORLD)
    atexit._run_exitfuncs()
    return group() is None, result.scores


@pytest.mark.slow
def test_the_process_group_ends_before_the_interpreter_does(project):
    assert [has_ended for has_ended, _ in Job(project.folder, 2, fit_and_exit, project).values] == [True, True]


def change_a_late_row(project):
    rows = project.train_rows * 10
    first = fit(config := bare(project, train__max_steps=1), rows)
    again = fit(config, rows)
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict())
    with pytest.raises(UserError, match=r"(?s)other rows.*overwrite=True"):
        fit(config, [*rows[:-1], rows[0]])
    for precision in ("bf16", "fp32"):
        folder = fit(bare(project, precision, train__max_steps=1, precision=precision), rows).folder
        assert json.loads((folder / "run.json").read_text())["machine"]["precision"] == precision
    train(bare(project, "streamed", train__max_steps=1), rows)


def test_rows_are_known_by_all_their_content_and_runs_follow_each_other(project):
    job = Job(project.folder, 1, change_a_late_row, project)
    assert job.values and job.output.count("train() streams the rows") == 1


def fit_held_models(project):
    name, losses = project.keys.pop("model__name"), {}
    for case, keys in {"whole": {}, "lora": {"model__lora": {"r": 2}}, "edited": {"model__lora": {"r": 2}}}.items():
        model, tokenizer = plain.load(name)
        if case == "edited":
            model.model.norm.weight.data *= 2
        result = fit(project.config(name=case, **keys), model=model, tokenizer=tokenizer)
        assert (result.model.get_base_model() if keys else result.model) is model
        losses[case] = plain.loss(model, tokenizer, project.eval_rows).item()
        with pytest.raises(UserError, match="already has an adapter" if keys else "trained in place"):
            fit(project.config(name=case, **keys), model=model, tokenizer=tokenizer)
    for keys in ({"model__quantize": "nf4"}, {"train__shard": True}):
        with pytest.raises(UserError, match="cannot be quantized or sharded"):
            fit(project.config(**keys), model=plain.load(name)[0])
    fresh, _ = plain.load(name)
    assert fit(project.config(name="whole"), model=fresh).model is fresh
    assert plain.loss(fresh, tokenizer, project.eval_rows).item() == losses["whole"]
    return losses


@pytest.mark.slow
def test_a_held_model_is_trained_in_place_and_known_by_its_weights(project):
    losses = in_a_process(project, fit_held_models)
    for case, keys in {"whole": {}, "lora": {"model__lora": {"r": 2}}}.items():
        assert Results(project.folder / case).lines() == project.run(f"named-{case}", **keys).lines()
    for case, loss in losses.items():
        again = project.evaluate(f"again-{case}", model__name=f"{case}/final")
        assert again.scores()["loss"] == pytest.approx(loss, abs=1e-5)
        assert len(list(project.folder.glob(f"{case}/start-*"))) == (case == "edited")


def fit_a_held_classifier(project):
    config = asdict(project.config(task="classification", data__columns={"text": "prompt", "label": "kind"}))
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    with pytest.raises(UserError, match="has 2 classes, and the data has 3"):
        fit(config, model=load(project.keys["model__name"]))
    with pytest.raises(UserError, match="needs a BertForSequenceClassification"):
        fit(config, model=transformers.AutoModel.from_pretrained(project.keys["model__name"]))
    return fit(config, model=load(project.keys["model__name"], num_labels=3)).model.config.id2label


def test_a_held_head_takes_its_class_names_from_the_data(project, model_folder):
    project.keys["model__name"] = model_folder("bert")
    assert in_a_process(project, fit_a_held_classifier) == dict(enumerate("abc"))


def fit_with_objects(project):
    def make(factor, suffix):
        class Scaled(CausalLM):
            def score(self, model, batch):
                scores = super().score(model, batch)
                scores.loss = scores.loss * factor
                return scores

        def letters(record):
            return len(record.prediction)

        longest = sys.modules["__main__"].longest = Metric(
            lambda record: {"each": [len(record.prediction)]}, lambda sums: max(sums["each"])
        )
        config = asdict(project.config(train__max_steps=1, report=True, eval__generate__max_new_tokens=3))
        config["data"]["train"] = {"path": "train.jsonl", "map": lambda row: row | {"prompt": row["prompt"] + suffix}}
        config["eval"]["metrics"] = [letters, longest]
        return lambda **options: fit(config | {"task": Scaled}, **options)

    first = make(1, "")()
    assert make(1, "")().scores == first.scores and {"eval_eval_letters", "eval_eval_longest"} <= set(first.scores)
    for edit, name in (((2, ""), "Scaled"), ((1, " a"), "own")):
        with pytest.raises(UserError, match=f"{name}, which was passed as an object"):
            make(*edit)()
    before = Results(first.folder).losses()
    doubled = Results(make(2, "")(overwrite=True).folder).losses()
    assert Results(make(1, " a")(overwrite=True).folder).losses() != before
    return before, doubled


def test_objects_are_taken_and_an_edit_is_never_passed_off_as_the_finished_run(project):
    [before], [doubled] = in_a_process(project, fit_with_objects)
    assert doubled == pytest.approx(2 * before) and "longest" in (project.folder / "run/report.html").read_text()


def fit_with_a_mean(project):
    config = project.config(train__max_steps=1, eval__generate__max_new_tokens=3)
    letters = sys.modules["__main__"].letters = lambda record: len(record.prediction)
    return fit(updated(config, {"eval.metrics": [letters]})).scores["eval_eval_letters"], letters.__name__


def test_another_process_can_report_on_a_metric_that_was_an_object(project):
    score, _ = in_a_process(project, fit_with_a_mean)
    assert re.search(rf"letters .* {score:.4f}", report([project.folder / "run"], [], []))


@pytest.mark.soak
def test_the_notebook_runs_in_a_kernel_and_an_edited_loss_trains_again(project, monkeypatch):
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", project.keys["model__name"])
        cell.source = cell.source.replace('"max_length": 512', '"max_length": 256').replace('tokens": 16', 'tokens": 2')
    [defining] = [cell for cell in notebook.cells if "class Focal" in cell.source]
    [training] = [cell for cell in notebook.cells if '"task": Focal' in cell.source]
    again = training.source.replace(", overwrite=True", "")
    later = [
        defining.source,
        again,
        defining.source.replace("** 2", "** 0"),
        f"try:\n    exec({again!r})\nexcept Exception as error:\n    print('REFUSED', error)",
        training.source,
    ]
    first = len(notebook.cells)
    notebook.cells += map(nbformat.v4.new_code_cell, later)
    shutil.copytree(ROOT / "samples/tickets", project.folder / "samples/tickets")
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": project.folder}}).execute()
    said = ["".join(output.get("text", "") for output in cell.outputs) for cell in notebook.cells[first:]]
    assert "Nothing was changed" in said[1] and "REFUSED" in said[3] and "Focal, which was passed" in said[3]
    assert "right_team on held" in notebook.cells[-1].outputs[-1]["data"]["text/plain"]
    plain_run, edited = (Results(project.folder / f"runs/{name}") for name in ("notebook", "focal"))
    assert edited.losses() == pytest.approx(plain_run.losses(), abs=1e-4)  # With that exponent, it is the plain loss.


def score_by_the_card(project):
    losses = {}
    for folder in sorted((project.folder / "run").glob("*/README.md")):
        [code] = re.findall(r"```python\n(.*?)```", folder.read_text(), re.DOTALL)
        with chdir(folder.parent):
            exec(code, loaded := {})
        config = project.config(name="unused", model__name=str(folder.parent), model__lora=None, data__train=None)
        accelerator, task = start_processes(config), load_task(config)
        [data] = load_sets(task)[1].values()
        losses[folder.parent.name] = evaluate(accelerator, loaded["model"], task, data, generate=False).scores["loss"]
    return losses


CARD_CASES = ["causal_lm", "lora", "qlora", "seq2seq", "classification", "token_classification", "speech", "pictures"]


@pytest.mark.slow
@pytest.mark.parametrize("case", CARD_CASES)
@pytest.mark.in_ci("lora", "classification")
def test_a_cards_lines_load_the_model_that_was_scored(project, model_folder, case):
    use_case(project, model_folder, case)
    run = project.run(train__max_steps=2, train__lr=1e-3, data__workers=0)
    logged = [line["loss"] for line in run.lines("eval") if not line["group"]]
    losses = in_a_process(project, score_by_the_card)
    assert {"best", "final"} <= set(losses)
    for name, loss in losses.items():
        text = (run.path / name / "README.md").read_text()
        assert loss == pytest.approx(min(logged) if name == "best" else logged[-1], abs=1e-4)
        assert ModelCard(text).data.library_name and re.search(rf"{logged[0]:.4f} \(.* to .*\) \| ", text)
        assert "train.jsonl" in text and "samples/" not in text and str(project.folder.parent) not in text


@pytest.mark.slow
def test_a_card_holds_no_row_and_an_edited_one_is_kept(project):
    run = project.run(train__max_steps=1, eval__group_by=["prompt"], model__lora={"r": 2})
    card = run.path / "final/README.md"
    assert not any(row["prompt"] in card.read_text() for row in project.eval_rows if len(row["prompt"]) > 9)
    card.write_text(mine := "My words.\n" + card.read_text())
    project.run(train__max_steps=2, eval__group_by=["prompt"], model__lora={"r": 2})
    assert card.read_text() == mine and "of 2 steps" in (run.path / "best/README.md").read_text()
    project.run(train__max_steps=3, extra=["--overwrite"])
    assert card.read_text() == mine and "of 3 steps" in (run.path / "best/README.md").read_text()


def test_bf16_halves_the_saved_models_and_leaves_the_run_as_it_was(project):
    whole, half = project.run("whole", eval__every=2), project.run(eval__every=2, checkpoint__dtype="bf16")
    assert half.lines() == whole.lines()
    for name in ("best", "final"):
        torch.testing.assert_close(half.weights(name), {k: v.bfloat16() for k, v in whole.weights(name).items()})
    assert transformers.AutoModelForCausalLM.from_pretrained(half.path / "final").dtype == torch.bfloat16
    assert half.weights("checkpoints/step-000005")["lm_head.weight"].dtype == torch.float32
    again = project.evaluate("again", model__name=str(half.path / "final"))
    assert again.scores()["loss"] == pytest.approx(half.scores()["loss"], rel=2e-3)


def test_each_file_of_a_tree_is_a_document_and_the_unread_get_a_note(project):
    files = {"a.md": b"# the\r\ncat\r\n", "deep/er/b.py": b"\xef\xbb\xbfdog = 1\n", "c.txt": b"one\ntwo\n"}
    files |= {"d.png": b"\x89PNG\0", ".git/HEAD": b"ref"}
    for name, content in files.items():
        (file := project.folder / "notes" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    source = {"path": str(project.folder / "notes"), "documents": True}
    _, data, _ = project.load(data__train=source)
    wanted = {"a.md": "# the\ncat\n", "c.txt": "one\ntwo\n", "deep/er/b.py": "dog = 1\n"}
    assert {example.row["file"]: example.row["text"] for example in data} == wanted
    output = project.run(data__train=source, extra=["--check"]).output
    assert "(d.png), as they are no text" in output and "(.git/HEAD), as they are hidden" in output
    assert "documents: true" in project.run(data__train="notes", extra=["--check"]).output


def test_bits_per_byte_is_the_loss_over_the_bytes_that_were_predicted(project):
    texts = ["the caf\u00e9 \u732b\u732b sat on the mat", "a dog"]
    keys = {"eval__metrics": ["bits_per_byte"], "model__max_length": 5}
    scores = project.evaluate(data__eval=project.write("texts", [{"text": text} for text in texts]), **keys).scores()
    tokenizer = tiny.make_tokenizer()
    predicted = sum(len(text.encode()) - len(tokenizer.tokenize(text)[0]) for text in texts)  # Less the first token.
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] * scores["tokens"] / math.log(2) / predicted)
