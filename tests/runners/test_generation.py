import plain
import pytest
from transformers import GenerationConfig


@pytest.fixture
def project(project):
    project.keys |= {"eval__generate__always": True, "eval__generate__max_new_tokens": 12}
    return project


def one_at_a_time(folder, rows, **options):
    model, tokenizer = plain.load(folder)
    return [plain.generate(model, tokenizer, row, 12, **options) for row in rows]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma2", "mamba"])
@pytest.mark.in_ci("llama", "gemma2", "mamba")
def test_each_text_is_what_the_row_gives_alone(project, model_folder, kind):
    """After some training, rows stop at different lengths, on a token that the model's config does not list."""
    keys = {"train__epochs": 6, "train__lr": 0.01, "eval__generate__repetition_penalty": 1.3}
    run = project.run(model__name=model_folder(kind), eval__on_start=False, **keys)
    assert run.texts() == one_at_a_time(run.path / "final", project.eval_rows, repetition_penalty=1.3)
    assert len({len(text.split()) for text in run.texts()}) > 1 or kind == "mamba"  # It runs row by row.
    cut_off = [line["cut_off"] for line in run.predictions()]
    assert not all(cut_off) and run.scores()["cut_off"] == sum(cut_off) / 11


@pytest.mark.parametrize(("processes", "budget"), [(1, 1), (3, 150)])
def test_any_split_gives_the_same_texts(project, processes, budget):
    run = project.evaluate(processes=processes, eval__max_batch_tokens=budget)
    assert run.texts() == one_at_a_time(project.keys["model__name"], project.eval_rows)
    assert [line["reference"] for line in run.predictions()] == [row["completion"] for row in project.eval_rows]


def test_stop_strings_end_only_their_own_row(project):
    whole = one_at_a_time(project.keys["model__name"], project.eval_rows)
    stop = whole[0][4:7]
    assert 0 < sum(stop in text for text in whole) < 11
    assert project.evaluate(eval__generate__stop=[stop]).texts() == [text.partition(stop)[0] for text in whole]


def test_the_models_own_generation_settings_apply(project):
    model, tokenizer = plain.load(project.keys["model__name"])
    model.generation_config = GenerationConfig(no_repeat_ngram_size=1, suppress_tokens=[*range(4, 200), 9999])
    model.generation_config.begin_suppress_tokens = list(range(200, 290))
    for part in (model, tokenizer):
        part.save_pretrained(folder := project.folder / "model")
    assert project.evaluate(model__name=str(folder)).texts() == one_at_a_time(folder, project.eval_rows)


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_bias": [[[70], 5.0]]},
        {"exponential_decay_length_penalty": (2, 3.0)},
        {"encoder_repetition_penalty": 3.0, "return_dict_in_generate": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_the_batched_decoder_lacks_takes_the_slow_path(project, settings):
    model, tokenizer = plain.load(project.keys["model__name"])
    model.generation_config = GenerationConfig(**settings, num_beams=2)
    for part in (model, tokenizer):
        part.save_pretrained(folder := project.folder / "model")
    run = project.evaluate(model__name=str(folder))
    assert run.texts() == one_at_a_time(folder, project.eval_rows, num_beams=1, return_dict_in_generate=False)
    assert run.texts() != one_at_a_time(project.keys["model__name"], project.eval_rows)
    assert f"{next(iter(settings))}, text is generated one row at a time" in run.output and "2 beams" in run.output


def test_beam_search(project):
    run = project.evaluate(processes=2, eval__generate__num_beams=3)
    assert run.texts() == one_at_a_time(project.keys["model__name"], project.eval_rows, num_beams=3)


def test_sampling_depends_on_the_seed_alone(project):
    project.keys |= {"eval__generate__temperature": 1.0, "eval__generate__top_p": 0.9}
    first = project.evaluate().texts()
    assert first == project.evaluate("split", 3, eval__max_batch_tokens=1).texts()
    assert first != project.evaluate("seeded", seed=1).texts()
    greedy = one_at_a_time(project.keys["model__name"], project.eval_rows)
    assert project.evaluate("narrow", eval__generate__top_p=1e-6).texts() == greedy


def test_rows_without_a_target_get_predictions_in_file_order(project):
    rows = [{"prompt": row["prompt"]} for row in project.eval_rows]
    keys = {"eval__generate__always": False, "eval__metrics": ["rouge"]}
    run = project.evaluate(processes=2, data__eval=project.write("prompts", rows), **keys)
    assert run.texts() == one_at_a_time(project.keys["model__name"], rows)
    assert "loss" not in run.scores() and "rouge1" not in run.scores()


def test_a_row_limit_and_a_users_metric_on_text(project):
    keys = {"eval__generate__always": False, "eval__generate__max_rows": 3}
    run = project.evaluate(eval__metrics=["my_metrics.output_letters"], **keys)
    texts = one_at_a_time(project.keys["model__name"], project.eval_rows[:3])
    assert run.texts() == texts + [None] * 8
    assert (run.scores()["examples"], run.scores()["output_letters"]) == (11, sum(map(len, texts)) / 3)


def test_a_conversation_generates_its_last_answer(project):
    turns = [("system", "the cat"), ("user", "a dog"), ("assistant", "sat"), ("user", "and"), ("assistant", "ran")]
    messages = [{"role": role, "content": content} for role, content in turns]
    [line] = project.evaluate(data__eval=project.write("chat", [{"messages": messages}])).predictions()
    model, tokenizer = plain.load(project.keys["model__name"])
    inputs = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=12, eos_token_id=[0, 2])[0, inputs["input_ids"].shape[1] :]
    assert (line["prediction"], line["reference"]) == (tokenizer.decode(output, skip_special_tokens=True), "ran")
