"""eval.shard, on real processes: the weights stay sharded, and each rank does work of its own."""

import copy
import os
import time
from functools import partial

import faults
import pytest
import seeing
import tiny
import torch
from cases import CASES, use_case
from harness import Job, load_prepared
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from labelling import label
from torch.distributed.tensor import DTensor

import train
from eval_loop import Evaluator
from plainloop.arguments import parse_arguments
from plainloop.config import RunConfig, updated
from plainloop.data.sets import load_sets
from plainloop.evaluation.plan import mark_row
from plainloop.gather import failing_together
from plainloop.hardware.budgets import Budgets, budgets_for
from plainloop.hardware.parallel import Replicated
from plainloop.hardware.signals import StopSignal
from plainloop.models import lockstep
from plainloop.models.shards import count_gathered, shardable_layers
from plainloop.startup import capacity
from plainloop.tasks import load_task
from plainloop.tasks.causal_lm import CausalLM

BY_LAYER = {"eval__shard": True}
TEXTS = {"eval__metrics": ["token_accuracy", "rouge"], "eval__generate__max_new_tokens": 5}


def assert_same_scores(run, one):
    assert len(run.lines()) == len(one.lines())
    for ours, theirs in zip(run.lines(), one.lines(), strict=True):
        for key in ("split", "set", "group", "episodes"):
            assert ours.pop(key, None) == theirs.pop(key, None)
        assert ours == pytest.approx(theirs, abs=1e-4, rel=1e-4)
    for folder in (one.path / "predictions").iterdir():
        for ours, theirs in zip(run.predictions(folder.name), one.predictions(folder.name), strict=True):
            assert ours.get("prediction") == pytest.approx(theirs.get("prediction"), abs=1e-4)


def insist_on_shards():
    """Whenever a layer runs outside training, it is the only whole one of all the run's models."""
    fetch, calls = lockstep.Lockstep.fetch, []

    def watched(self, number, needs_a_copy):
        fetch(self, number, needs_a_copy)
        calls.append(number)
        layers = [layer for layer in (reference() for reference in self.layers) if layer is not None]
        whole = {id(p) for layer in layers for p in layer.parameters() if not isinstance(p, DTensor)}
        assert whole == set(map(id, self.layers[number]().parameters()))

    def evaluate(self, *arguments, **options):
        calls.clear()
        result = original(self, *arguments, **options)
        assert calls or self.accelerator.process_index
        return result

    original = Evaluator.evaluate
    lockstep.Lockstep.fetch, Evaluator.evaluate = watched, evaluate


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize("case", [case for case in CASES if case != "qlora"])
@pytest.mark.in_ci("on_policy_distill-3", "tools_grpo-2")
def test_every_config_gives_the_run_of_one_process(project, model_folder, case, processes):
    use_case(project, model_folder, case)
    project.keys |= {"train__max_steps": 2, "eval__generate__always": True, "data__workers": 0}
    one = project.run("one")
    run = project.run(processes=processes, before=insist_on_shards, **BY_LAYER)
    assert_same_scores(run, one)
    assert "a layer at a time" in run.output and count_notes(run) == count_notes(one)


@pytest.mark.slow
def test_a_run_that_only_evaluates_and_predict_py(project, model_folder):
    project.keys |= TEXTS | {"model__name": model_folder("qwen3", dtype="bfloat16")}
    checks = faults.together(insist_on_shards, faults.insist_that_the_group_ends)
    one = project.evaluate("one")
    assert_same_scores(project.evaluate(processes=3, before=checks, **BY_LAYER), one)
    flags = "--eval.shard=true", "--eval.generate.max_new_tokens=5"
    lines, output = label(project, project.keys["model__name"], project.eval_rows, *flags, processes=2)
    assert [line["prediction"] for line in lines] == one.texts() and "a layer at a time" in output


@pytest.mark.soak
@pytest.mark.parametrize("processes", [2, 3])
def test_a_rank_with_no_picture(project, model_folder, processes):
    rows = seeing.shape_rows(project.folder, 1, 0) + project.eval_rows[:3]
    project.keys |= TEXTS | {"data__eval": project.write("rows", rows), "task": "multimodal"}
    project.keys |= {"model__name": model_folder("gemma3"), "eval__max_batch_tokens": 1}
    assert_same_scores(project.evaluate(processes=processes, **BY_LAYER), project.evaluate("one"))


def any_split(flags):
    """Every rank draws the same cases. Each also scores them alone, on a model that is whole."""
    config = parse_arguments(flags).config
    accelerator = train.start_processes(config)
    whole_task, task = (load_task(updated(config, {"eval.shard": shard})) for shard in (False, True))
    [examples] = (list(data) for data in load_sets(task)[1].values())
    models = load_prepared(accelerator, whole_task), load_prepared(accelerator, task)
    cases = []

    def results(task, model, rows, budget):
        parallel, stop = Replicated(accelerator, model), StopSignal(accelerator)
        evaluator = Evaluator(accelerator, task, {}, Budgets(budget, budget, budget), parallel, stop)
        with evaluator.evaluating(model):
            return evaluator.score_rows(model, copy.deepcopy(rows), {})

    new_tokens = st.sampled_from([0, 1, 1, 2, 9])  # With 1, a row stops at once.
    chosen = st.lists(st.tuples(st.sampled_from(examples), new_tokens), min_size=1, max_size=7)

    @settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(chosen, st.sampled_from([1, 60, 1000]))
    def check(chosen, budget):
        rows = [mark_row([copy.copy(example)], task, wants_text=False) for example, _ in chosen]
        for [example], (_, count) in zip(rows, chosen, strict=True):
            example.new_tokens = count
        wanted, found = results(whole_task, models[0], rows, 1), results(task, models[1], rows, budget)
        assert [own.get("prediction") for own in found] == [own.get("prediction") for own in wanted]
        assert [own["loss"] for own in found] == pytest.approx([own["loss"] for own in wanted], rel=1e-5)
        cases.append(len(rows))

    check()
    accelerator.end_training()
    return cases


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.in_ci("3")
def test_no_split_hangs_or_changes_a_result(project, processes):
    rows = [*project.eval_rows, {"prompt": "the cat " * 90, "completion": "a dog"}, {"prompt": "a", "completion": "a"}]
    flags = project.flags(data__train=None, data__eval=project.write("eval", rows))
    sizes = Job(project.folder, processes, any_split, flags).values[0]
    assert min(sizes) < processes < max(sizes)


def unlike_work(flags):
    """Each rank runs the model or a copy, as often as it likes, and breaks some passes off."""
    config = parse_arguments(flags).config
    accelerator = train.start_processes(config)
    whole, model = (load_prepared(accelerator, load_task(updated(config, {"eval.shard": s}))) for s in (False, True))
    twin, ids, generator = copy.deepcopy(model), torch.arange(9)[None], torch.Generator()
    with torch.no_grad():
        for parameter in shardable_layers(twin)[0].parameters():
            parameter.zero_()
        wanted = {model: whole(ids).logits}
        for parameter in shardable_layers(whole)[0].parameters():
            parameter.zero_()
        wanted[twin] = whole(ids).logits

    passes = 0
    for seed in range(10):
        generator.manual_seed(10 * seed + accelerator.process_index)
        with torch.no_grad(), lockstep.in_step(model), failing_together(accelerator):
            for kind in torch.randint(3, [int(torch.randint(4, [], generator=generator))], generator=generator):
                if kind == 2:
                    failing = shardable_layers(model)[1].mlp.register_forward_hook(lambda *_: 1 / 0)
                    with failing, pytest.raises(ZeroDivisionError):
                        model(ids)
                else:
                    torch.testing.assert_close((twin if kind else model)(ids).logits, wanted[twin if kind else model])
                    passes += 1

    embedded = model.get_input_embeddings()(ids).detach().requires_grad_()
    gradients = [torch.autograd.grad(own(inputs_embeds=embedded).logits.sum(), embedded) for own in (twin, whole)]
    torch.testing.assert_close(*gradients)
    accelerator.end_training()
    return passes


def test_ranks_may_run_other_models_and_break_off(project, model_folder):
    flags = project.flags(data__train=None, model__name=model_folder("llama", num_hidden_layers=4))
    assert len(set(Job(project.folder, 3, unlike_work, flags).values)) > 1


def in_the_second_layer(action, rank):
    """Do something in the middle of every pass of an evaluation, on one rank."""
    score = CausalLM.score

    def failing(self, model, batch):
        if model.training or int(os.environ["RANK"]) != rank or not batch.measured:
            return score(self, model, batch)
        mlp = shardable_layers(model)[1].mlp
        mlp.forward = lambda states: action(batch) or type(mlp).forward(mlp, states)
        try:
            return score(self, model, batch)
        finally:
            del mlp.forward

    CausalLM.score = failing


def exhaust_memory_if_several(batch):
    if len(batch.examples) > 1:
        faults.exhaust_memory(None)


def test_one_rank_halves_its_batches(project):
    project.keys |= TEXTS
    short = partial(in_the_second_layer, exhaust_memory_if_several, 1)
    assert_same_scores(project.evaluate(processes=2, before=short, **BY_LAYER), project.evaluate("one"))


def terminate_while_gathering():
    """The signal comes between two of a layer's transfers, in the evaluation after step 2."""
    start, armed = lockstep.Lockstep._rows_a_rank, []
    faults.at_step(2, armed.append, rank=1)()

    def rows_a_rank(self, share):
        if armed:
            faults.terminate(armed.pop())
            time.sleep(0.01)
        return start(self, share)

    lockstep.Lockstep._rows_a_rank = rows_a_rank


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code"),
    [(terminate_while_gathering, 143), (faults.while_evaluating(2, faults.crash, rank=1), 1)],
    ids=["signal", "error"],
)
def test_a_signal_or_an_error_on_one_rank_stops_all_and_saves(project, fault, code):
    project.keys |= TEXTS | BY_LAYER | {"eval__every": 2, "eval__on_start": False}
    assert project.run(processes=2, code=code, before=fault).checkpoints() == [2]


@pytest.mark.soak
@pytest.mark.parametrize("keys", [{}, {"model__lora": {"r": 2}}], ids=["whole", "lora"])
def test_a_reference_is_sharded_and_shares_the_frozen_weights(project, pairs, keys):
    project.module(
        "looking",
        """
        import torch
        from torch.distributed.tensor import DTensor
        from recipes.dpo import Preference
        class Looking(Preference):
            def score(self, model, batch):
                own, theirs = (dict(m.named_parameters()) for m in (model, self.reference))
                for name in (name for name in own if ".layers." in name and torch.is_grad_enabled()):
                    assert isinstance(theirs[name], DTensor)
                    assert (own[name] is theirs[name]) == (not own[name].requires_grad), name
                return super().score(model, batch)
        """,
    )
    run = project.run(processes=2, task="looking.Looking", train__shard=True, **keys)
    assert_same_scores(run, project.run("one", **keys))


@pytest.mark.soak
def test_compiled_layers_and_the_fixed_cache(project):
    project.seconds = 600
    project.keys |= TEXTS
    run = project.evaluate(processes=2, train__compile=True, before=faults.use_quick_compiler, **BY_LAYER)
    assert_same_scores(run, project.evaluate("one"))
    assert "Note: " not in run.output


def with_memory(size):
    capacity.least_memory = lambda accelerator: size


@pytest.mark.soak
def test_auto_keeps_the_weights_sharded_only_if_it_must_and_says_so(project, model_folder):
    project.keys["model__name"] = model_folder("llama", num_hidden_layers=24)
    count = os.path.getsize(f"{project.keys['model__name']}/model.safetensors") // 4
    roomy = project.evaluate("roomy", 2)
    assert "eval.shard" not in roomy.output
    tight = project.evaluate("tight", 2, before=partial(with_memory, 3.5 * count))
    assert "a layer at a time" in tight.output
    assert_same_scores(tight, roomy)
    refused = project.refusal("false", 2, data__train=None, before=partial(with_memory, 3.5 * count), eval__shard=False)
    assert "eval.shard: auto" in refused
    assert "holds the whole weights" in project.run("trains", 2, train__shard=True, train__max_steps=1).output


def test_lora_on_70b_fits_on_eight_gpus_by_the_figures_in_the_docs():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        config = tiny.tf.LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128_256)
        model = tiny.tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    layer = 2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28672 + 2 * 8192
    outside = 2 * 128_256 * 8192 + 8192
    assert count_gathered(model) == outside + 2 * layer

    lora = capacity.Sizes(outside + 80 * layer, outside + 2 * layer, weight=2, working=2)
    config = RunConfig.of(parse_arguments(["--train.shard=true", "--data.train=x", "--data.eval=x"]).config)
    assert capacity.choose_gathering(config, lora, ranks=8, memory=80e9) == "layers"
    assert round(max(capacity.needs(lora, "layers", 8, True, True).values()) / 1e9) == 25
    assert capacity.choose_gathering(config, lora, ranks=8, memory=288e9) == "whole"
    budgets = budgets_for(model, 80 * 10**9, half=True, trains=True, shares=8, by_layer=True)
    assert budgets.score >= 16_384 and budgets.generate >= 16_384


def count_notes(run):
    """The note on record.raw is given only if the first rank judges such a sample."""
    return run.output.count("Note: ") - run.output.count("should read record.raw")
