"""The recipes for embeddings, rewards, masks, spans and pictures, against plain loops and what others wrote."""

import json
import math
import random
import shutil
from itertools import islice
from unittest.mock import Mock

import plain
import pytest
import seeing
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from harness import ROOT, first_step, lines_of, load_prepared, one_update, write_blocks
from labelling import label
from PIL import Image
from plain import check_every_split
from task_rows import use

import train
from plainloop.batch import Batch
from plainloop.data.order import step_examples
from plainloop.rng import seed_everything

EMBEDDING = "recipes.embedding.Embedding"
SPANS = "recipes.question_answering.QuestionAnswering"
PICTURES = "recipes.image_classification.ImageClassification"
MINI = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def project(project):
    project.keys |= plain.CONSTANT
    return project


def whole(project, model_folder, kind, auto_class, **settings):
    """A model with its head already made, so that both sides start from the same."""
    torch.manual_seed(0)
    shutil.copytree(model_folder(kind), folder := project.folder / "whole")
    auto_class.from_pretrained(folder, **settings).save_pretrained(project.folder / "saved")
    shutil.copytree(project.folder / "saved", folder, dirs_exist_ok=True)
    project.keys["model__name"] = str(folder)
    return auto_class.from_pretrained(folder)


def check_on_examples(project, model, loss_of):
    """As `check_every_split`, for a loss that needs the step's examples and not only its rows."""
    task, data, _ = project.load()
    steps = iter(list(islice(step_examples(task.config, data, 0), 5)))
    project.keys["train__max_steps"] = 5
    return check_every_split(project, model, lambda rows: loss_of(task, next(steps)))


@pytest.fixture
def queries(project, model_folder):
    others = tiny.chat_rows(22, seed=5)
    rows = [{"query": row["prompt"], "positive": row["completion"], "kind": row["kind"]} for row in project.train_rows]
    for number, row in enumerate(rows):
        row |= {"negatives": [other["completion"] for other in others[: number % 3]] + ["a cat"] * (number % 5 == 0)}
        row |= {"positive": "a cat"} if number % 4 == 0 else {}
    use(project, rows, task=EMBEDDING, model__name=model_folder("bert", template=False, initializer_range=0.3))
    return rows


def mean_vectors(model, tokenizer, texts):
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in texts])


@pytest.mark.slow
def test_embedding_equals_a_plain_loop(project, queries):
    model, tokenizer = plain.load(project.keys["model__name"], tf.AutoModel)

    def losses(rows, passages):
        vectors = (F.normalize(mean_vectors(model, tokenizer, t)) for t in ([row["query"] for row in rows], passages))
        for row, logits in zip(rows, 20 * next(vectors) @ next(vectors).T, strict=True):
            own = passages.index(row["positive"])
            counted = [n for n, passage in enumerate(passages) if n == own or passage != row["positive"]]
            yield logits[counted].logsumexp(0) - logits[own], int((logits > logits[own]).sum()) + 1

    def passages_of(rows):
        """A row that lists its positive as a negative too has it once."""
        return [text for row in rows for text in dict.fromkeys([row["positive"], *row["negatives"]])]

    run = check_every_split(project, model, lambda rows: sum(n for n, _ in losses(rows, passages_of(rows))) / len(rows))
    found, ranks = zip(*losses(queries[:11], sorted(set(passages_of(queries[:11])))), strict=True)
    assert run.scores()["loss"] == pytest.approx(sum(found).item() / 11, abs=1e-4)
    assert [line["values"]["rank"] for line in run.predictions()] == list(ranks)
    assert run.scores()["ndcg_at_10"] == pytest.approx(sum((r <= 10) / math.log2(r + 1) for r in ranks) / 11)

    corpus = [tiny.sentence(random.Random(n)) for n in range(30)]
    options = {"corpus": project.write("corpus", [{"text": text} for text in corpus])}
    wider = project.evaluate("wider", 2, model__name=str(run.path / "final"), task_options=options)
    found, _ = zip(*losses(queries[:11], sorted({*passages_of(queries[:11]), *corpus})), strict=True)
    assert wider.scores()["loss"] == pytest.approx(sum(found).item() / 11, abs=1e-4)
    project.write("corpus", [{"text": "a"}])
    keys = {"model__name": str(run.path / "final"), "task_options": options, "data__train": None}
    assert "task_options.corpus: other rows" in project.refusal("wider", **keys)


@pytest.mark.parametrize(("budget", "batches", "passes"), [(60, range(4, 13), 2), (10_000, [1], 1)])
def test_with_dropout_the_cached_gradient_is_that_of_the_same_passes_kept_whole(
    project, queries, model_folder, accelerator, budget, batches, passes
):
    dropout = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    task, data, _ = project.load(
        model__name=model_folder("bert", **dropout), train__batch_size=12, train__max_grad_norm=0
    )
    model = load_prepared(accelerator, task)
    step = first_step(accelerator, task, model, data, budget)
    vectors = []
    for number, batch in enumerate(step.batches):
        seed_everything(0, 1, 0, 1 + number)
        vectors += task.vectors(model, batch)
    loss = task.step_loss(vectors, [example for batch in step.batches for example in batch.examples]).mean()
    used = [parameter for name, parameter in model.named_parameters() if "pooler" not in name]
    wanted, before = torch.autograd.grad(loss, used), [parameter.detach().clone() for parameter in used]
    optimizer = torch.optim.SGD(used, lr=task.config.train.lr)
    task.vectors = calls = Mock(wraps=task.vectors)
    found = one_update(accelerator, train.Objective(model, task), optimizer, step, 1.0).loss
    assert len(step.batches) in batches and found == pytest.approx(loss.item(), abs=1e-5)
    assert calls.call_count == passes * len(step.batches) and not model.get_input_embeddings().sparse
    torch.testing.assert_close(
        [old - new.detach() for old, new in zip(before, used, strict=True)], wanted, atol=1e-5, rtol=1e-4
    )


@pytest.mark.soak
@pytest.mark.parametrize(("mode", "lora"), [("cls", None), ("max", None), ("lasttoken", {"r": 2}), ("mean", None)])
def test_pooling_and_prompts_are_the_models_own_and_are_saved(project, queries, model_folder, mode, lora):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(model_folder("distilbert"), max_seq_length=12)]
    parts += [modules.Pooling(32, mode, include_prompt=mode != "mean"), *[modules.Normalize()] * (mode == "cls")]
    theirs = SentenceTransformer(modules=parts, prompts={"query": "the dog ", "document": "a "}, device="cpu")
    theirs.save(str(project.folder / "theirs"))
    run = project.run(model__name="theirs", model__lora=lora, train__max_steps=2)
    texts = [row["query"] + " and then home" for row in queries[:5]]
    for name in ("theirs", "run/final"):
        model = SentenceTransformer(str(project.folder / name), device="cpu")
        for role, encode in (("query", model.encode_query), ("text", model.encode_document)):
            lines, _ = label(
                project, name, [{role: text} for text in texts], "--overwrite", processes=1 + 2 * bool(lora)
            )
            found = torch.tensor([line["prediction"] for line in lines])
            torch.testing.assert_close(found, encode(texts, convert_to_tensor=True), atol=1e-5, rtol=1e-4)
    assert "SentenceTransformer(" in (run.path / "final/README.md").read_text()


@pytest.mark.soak
def test_minilm_gives_the_loss_vectors_and_scores_of_sentence_transformers(project, real_data):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import evaluation, losses

    rows = lines_of(real_data / "summaries/eval.jsonl")[:100]
    use(project, rows, task=EMBEDDING, model__name=MINI, data__columns={"query": "target", "positive": "source"})
    project.keys |= {"data__eval": project.keys["data__train"], "train__batch_size": 16, "threads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    run, model = (
        project.run(train__max_steps=1, model__kwargs=no_dropout),
        SentenceTransformer(MINI, device="cpu").eval(),
    )

    def loss_of(some):
        features = [model.preprocess([row[column] for row in some]) for column in ("target", "source")]
        return losses.MultipleNegativesRankingLoss(model)(features, None)

    asked, corpus = ({str(n): row[column] for n, row in enumerate(rows)} for column in ("target", "source"))
    theirs = evaluation.InformationRetrievalEvaluator(asked, corpus, {n: {n} for n in asked})(model)
    for key in ("recall_at_1", "recall_at_10", "ndcg_at_10", "mrr_at_10"):
        assert run.lines("eval")[0][key] == pytest.approx(theirs["cosine_" + key.replace("_at_", "@")])
    lines, _ = label(project, MINI, [{"text": text} for text in corpus.values()][:8])
    wanted = model.encode(list(corpus.values())[:8], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([line["prediction"] for line in lines]), wanted, atol=1e-5, rtol=0)
    plain.assert_same_training(run, plain.train(project, model, loss_of, 1))


@pytest.mark.usefixtures("pairs")
@pytest.mark.soak
def test_reward_model_equals_a_plain_loop_and_rewards_grpo(project, model_folder):
    model = whole(project, model_folder, "llama", tf.AutoModelForSequenceClassification, num_labels=1)
    project.keys |= {"task": "recipes.reward_model.RewardModel", "task_options": {}}
    tokenizer = tf.AutoTokenizer.from_pretrained(model_folder("llama"))

    def reward(prompt, answer):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits[0, 0]

    def margins(rows):
        return torch.stack(
            [reward(row["prompt"], row["chosen"]) - reward(row["prompt"], row["rejected"]) for row in rows]
        )

    run = check_every_split(project, model, lambda rows: -F.logsigmoid(margins(rows)).mean())
    assert run.scores()["preference_accuracy"] == pytest.approx((margins(project.train_rows[:11]) > 0).float().mean())
    [line], _ = label(project, run.path / "final", [{"prompt": "a cat", "completion": "the dog"}])
    assert line["prediction"] == pytest.approx(reward("a cat", "the dog").item(), abs=1e-4)

    write_blocks("docs/recipes.md", project.folder)
    shutil.copytree(run.path / "final", project.folder / "runs/reward_model/best")
    options = {"reward": "learnt.reward", "samples": 2, "max_new_tokens": 4}
    keys = {
        "model__name": model_folder("llama"),
        "task": "recipes.grpo.GRPO",
        "task_options": options,
        "data__eval": {},
    }
    asked = project.write("asked", [{"prompt": "a cat"}])
    for line in lines_of(project.run("grpo", **keys, data__train=asked).path / "rollouts/step-000001.jsonl"):
        assert line["reward"] == pytest.approx(reward("a cat", line["text"]).item(), abs=1e-3)


@pytest.fixture
def texts(project, model_folder):
    rows = [{"text": f"{row['prompt']} {row['completion']}"} for row in project.train_rows]
    use(project, rows, task="recipes.masked_lm.MaskedLM", model__name=model_folder("distilbert"))


@pytest.mark.usefixtures("texts")
@pytest.mark.soak
def test_masked_lm_equals_a_plain_loop(project):
    model, tokenizer = plain.load(project.keys["model__name"], tf.AutoModelForMaskedLM)

    def loss_of(task, examples):
        total = 0
        for example in examples:
            (ids, places), labels = task.mask(example), torch.full((example.length,), -100)
            labels[places] = torch.tensor(tokenizer(example.row["text"])["input_ids"])[places]
            total += model(ids[None], labels=labels[None]).loss * len(places)
        return total / sum(example.targets for example in examples)

    run = check_on_examples(project, model, loss_of)
    [line], _ = label(project, run.path / "final", [{"text": (text := "the <|notimestamps|> sat <|notimestamps|>")}])
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    wanted = model(ids).logits[ids == tokenizer.mask_token_id].argmax(-1)
    assert line["prediction"] == [tokenizer.decode(token).strip() for token in wanted]


@pytest.mark.usefixtures("texts")
def test_masks_are_new_in_each_epoch_and_the_head_sees_only_them(project, accelerator):
    task, data, _ = project.load(train__batch_size=22, data__train=project.write("long", [{"text": "7" * 200}] * 22))
    first, second = ([task.mask(e) for e in step] for step in islice(step_examples(task.config, data, 0), 2))
    assert not any(one[1].equal(other[1]) for one, other in zip(first, second, strict=True))
    shown = torch.cat([ids[places] for ids, places in first + second])
    assert len(shown) == 44 * 30 and (shown == task.mask_id).float().mean() == pytest.approx(0.8, abs=0.03)
    model, rows = load_prepared(accelerator, task), []
    model.vocab_transform.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1].numel()))
    task.score(model, Batch(examples := list(data)[:3], task.collate(examples)))
    assert rows == [90] and task.runner_for(model).head.linear is model.vocab_projector


def windows_of(tokenizer, row, length, overlap):
    how = {"truncation": "only_second", "max_length": length, "stride": overlap, "return_offsets_mapping": True}
    found = tokenizer(row["question"].strip(), row["context"], return_overflowing_tokens=True, **how)
    for number, ids in enumerate(found["input_ids"]):
        parts = zip(found.sequence_ids(number), found["offset_mapping"][number], strict=True)
        yield torch.tensor([ids]), {place: span for place, (part, span) in enumerate(parts) if part == 1}


@torch.no_grad()
def search(model, tokenizer, row, length, overlap, may_abstain):
    best, nothing = (-math.inf, ""), math.inf
    for ids, spans in windows_of(tokenizer, row, length, overlap):
        starts, ends = (logits[0].tolist() for logits in model(ids)[:2])
        nothing = min(nothing, starts[0] + ends[0])
        for start in spans:
            for end in filter(spans.__contains__, range(start, start + 30)):
                best = max(best, (starts[start] + ends[end], row["context"][spans[start][0] : spans[end][1]].strip()))
    return "" if may_abstain and nothing > best[0] else best[1]


@pytest.mark.slow
def test_question_answering_equals_a_plain_loop_and_a_plain_search(project, model_folder):
    generator, rows = random.Random(0), []
    for number in range(12):
        before, after = (" ".join(generator.choices(tiny.WORDS, k=generator.randint(2, 25))) for _ in range(2))
        answers = (
            {"text": ["7 8"], "answer_start": [len(before) + 1]} if number % 4 else {"text": [], "answer_start": []}
        )
        rows.append({"question": "the cat", "context": f"{before} 7 8 {after}", "answers": answers})
    use(project, rows, task=SPANS, task_options={"overlap": 6}, model__max_length=24)
    model = whole(project, model_folder, "distilbert", tf.AutoModelForQuestionAnswering)
    tokenizer = tf.AutoTokenizer.from_pretrained(project.keys["model__name"])

    def loss_of(task, examples):
        total = 0
        for example in examples:
            [(ids, spans)] = [
                w for w in windows_of(tokenizer, example.row, 24, 6) if w[0][0].tolist() == example.inputs["input_ids"]
            ]
            words = {example.row["context"][slice(*span)].strip(): place for place, span in spans.items()}
            ends = [words["7"], words["8"]] if example.row["answers"]["text"] and {"7", "8"} <= set(words) else [0, 0]
            total += model(ids, start_positions=torch.tensor(ends[:1]), end_positions=torch.tensor(ends[1:])).loss
        return total / len(examples)

    run = check_on_examples(project, model, loss_of)
    wanted = [search(model, tokenizer, row, 24, 6, may_abstain=True) for row in rows[:11]]
    right = [text == "".join(row["answers"]["text"]) for text, row in zip(wanted, rows, strict=False)]
    assert run.texts() == wanted and run.scores()["exact_match"] == sum(right) / 11 and run.scores()["tokens"] > 20
    project.write("train", [rows[1] | {"answers": {"text": ["7 8"], "answer_start": [0]}}])
    assert "does not stand at character 0" in project.refusal("bad")


@pytest.mark.soak
def test_distilbert_gives_the_answers_of_a_plain_search(project, real_data):
    name, rows = "distilbert/distilbert-base-cased-distilled-squad", lines_of(real_data / "squad/eval.jsonl")[::12]
    keys = {"model__name": name, "model__max_length": 96, "task_options": {"overlap": 24}, "threads": 2}
    run = project.evaluate(task=SPANS, data__eval=project.write("squad", rows), **keys)
    model, tokenizer = plain.load(name, tf.AutoModelForQuestionAnswering)
    assert run.texts() == [search(model, tokenizer, row, 96, 24, may_abstain=False) for row in rows]
    assert run.scores()["token_f1"] > 0.7 and run.scores()["tokens"] > 2 * len(rows)


@pytest.mark.soak
def test_picture_classes_from_folders_equal_a_plain_loop(project, model_folder):
    for number, row in enumerate(seeing.shape_rows(project.folder, 22, 0)):
        (folder := project.folder / "pictures" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        shutil.copy(project.folder / row["image"], folder)
    model = whole(project, model_folder, "vit", tf.AutoModelForImageClassification, id2label=dict(enumerate("abc")))
    source = str(project.folder / "pictures")
    project.keys |= {"task": PICTURES, "task_options": {"flip": True}, "data__train": source, "data__eval": source}
    processor = tf.AutoImageProcessor.from_pretrained(project.keys["model__name"])

    def loss_of(task, examples, augmented=True):
        pictures = [Image.open(f"{source}/{example.row['image']}").convert("RGB") for example in examples]
        if augmented:
            pictures = [task.augment(p, example.generator()) for p, example in zip(pictures, examples, strict=True)]
        labels = torch.tensor(["abc".index(example.row["image"][0]) for example in examples])
        return model(**processor(pictures, return_tensors="pt"), labels=labels).loss

    run = check_on_examples(project, model, loss_of)
    task, _, sets = project.load()
    assert run.scores()["loss"] == pytest.approx(loss_of(task, list(sets["eval"]), False).item(), abs=1e-4)
    lines, _ = label(project, run.path / "final", f"{source}/a")
    assert [line["prediction"] for line in lines] == run.texts()[:8]


@pytest.mark.soak
def test_vit_keeps_its_own_classes_though_two_have_one_name(project, real_data):
    name, files = "google/vit-base-patch16-224", sorted((ROOT / "samples/shapes").glob("eval-?.png"))[:4]
    model, processor = (
        tf.AutoModelForImageClassification.from_pretrained(name),
        tf.AutoImageProcessor.from_pretrained(name),
    )
    with torch.no_grad():
        logits = model(**processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")).logits
    labels = [*logits.argmax(-1).tolist()[:2], 134, 517]
    rows = project.write("rows", [{"image": str(file), "label": n} for file, n in zip(files, labels, strict=True)])
    run = project.evaluate(task=PICTURES, model__name=name, data__eval=rows)
    assert run.texts() == [model.config.id2label[number] for number in logits.argmax(-1).tolist()]
    assert [line["reference"] for line in run.predictions()[2:]] == ["crane (134)", "crane (517)"]
    assert run.scores()["loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(labels)).item(), abs=1e-4)


@pytest.mark.soak
def test_a_plain_module_on_a_table(project, monkeypatch):
    write_blocks("docs/recipes.md", project.folder)
    monkeypatch.syspath_prepend(project.folder)
    generator = random.Random(0)
    rows = [{"width": generator.random(), "height": generator.random()} for _ in range(22)]
    rows = [row | {"area": row["width"] * row["height"]} for row in rows]
    use(project, rows, task="table.Areas", report=True)
    del project.keys["model__name"]
    seed_everything(0)
    model = project.load()[0].build_model()

    def loss_of(some):
        inputs = torch.tensor([[row["width"], row["height"]] for row in some])
        return F.mse_loss(model(inputs)[:, 0], torch.tensor([row["area"] for row in some]))

    project.keys["report"] = False
    run = check_every_split(project, model, loss_of)
    assert project.run("sharded", 2, train__shard=True, report=True).losses() == pytest.approx(run.losses(), abs=1e-5)
    assert (project.folder / "sharded/report.html").exists() and (run.path / "final/README.md").exists()
    assert project.evaluate("again", model__name=str(run.path / "final")).scores()["loss"] == pytest.approx(
        run.scores()["loss"]
    )
    lines, _ = label(project, run.path / "final", [{"width": 0.5, "height": 0.5}], "--task=table.Areas")
    assert lines[0]["prediction"] == pytest.approx(model(torch.tensor([0.5, 0.5])).item(), abs=1e-4)
    assert len(project.run(run.path.name, train__max_steps=6).losses()) == 6
    assert json.loads((run.path / "run.json").read_text())["weights"] == []
