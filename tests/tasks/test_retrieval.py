"""The reranker, and queries with several right passages, against sentence-transformers and obvious computations."""

import itertools
import math
import random

import plain
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from harness import lines_of
from hypothesis import given
from hypothesis import strategies as st
from labelling import label
from task_rows import classifier, use

from metrics import Record
from metrics.ranks import mrr_at, ndcg_at, rank_values, recall_at
from plainloop.data.fields import Fields
from plainloop.data.passages import Passages, read_passages
from plainloop.data.rows import Row
from plainloop.errors import UserError

RERANKER, EMBEDDING = "recipes.reranker.Reranker", "recipes.embedding.Embedding"


def obvious_scores(is_right, k):
    """Recall, nDCG and the reciprocal rank of one ranking."""
    places = [place for place, right in enumerate(is_right[:k], 1) if right]
    best = sum(1 / math.log2(place + 1) for place in range(1, min(sum(is_right), k) + 1))
    return len(places) / sum(is_right), sum(1 / math.log2(p + 1) for p in places) / best, 1 / places[0] if places else 0


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=5), st.integers(1, 4))
def test_ranks_are_the_mean_over_every_order_of_the_ties(passages, k):
    passages = [*passages, (1, True)]
    merits = [merit for merit, _ in passages]
    orders = (sorted(order, key=lambda passage: -passage[0]) for order in itertools.permutations(passages))
    wanted = torch.tensor([obvious_scores([right for _, right in order], k) for order in orders]).double().mean(0)
    ranks = [[sum(other >= merit for other in merits), merits.count(merit) - 1] for merit, right in passages if right]
    found = [metric(k).count(Record(values=rank_values(ranks)))["sum"] for metric in (recall_at, ndcg_at, mrr_at)]
    assert found == pytest.approx(wanted.tolist(), abs=1e-6)


@pytest.fixture
def queries(project):
    texts = [f"{row['completion']} {number}" for number, row in enumerate(project.train_rows * 3)]
    rows = [
        {"query": f"{row['prompt']} {n}", "pos": texts[3 * n : 3 * n + 1 + n % 2], "neg": texts[3 * n + 2 : 3 * n + 4]}
        for n, row in enumerate(project.train_rows)
    ]
    use(project, rows, task=RERANKER, **plain.CONSTANT)
    return rows


@pytest.mark.soak
def test_the_reranker_equals_a_plain_loop(project, model_folder, queries):
    model, _ = classifier(project, model_folder, num_labels=1)
    tokenizer = tf.AutoTokenizer.from_pretrained(model_folder("bert", template=False))
    (project.folder / "classifier/chat_template.jinja").unlink()

    def loss(rows):
        pairs = [(row["query"], text, key == "pos") for row in rows for key in ("pos", "neg") for text in row[key]]
        logits = torch.cat([model(**tokenizer(*pair[:2], return_tensors="pt")).logits[0] for pair in pairs])
        return F.binary_cross_entropy_with_logits(logits, torch.tensor([float(pair[2]) for pair in pairs]))

    plain.check_every_split(project, model, loss)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distilbert", "qwen3"])
@pytest.mark.in_ci("qwen3")
def test_a_saved_reranker_gives_cross_encoder_its_scores(project, model_folder, queries, kind):
    from sentence_transformers import CrossEncoder

    run = project.run(model__name=model_folder(kind), model__max_length=48, train__max_steps=1)
    lines, _ = label(project, run.path / "final", queries[:6])
    model = CrossEncoder(str(run.path / "final"))
    for row, line in zip(queries, lines, strict=False):
        wanted = model.predict([(row["query"], text) for text in row["pos"] + row["neg"]], batch_size=1)
        assert line["prediction"] == pytest.approx(wanted.tolist(), abs=1e-5)


@pytest.mark.soak
def test_ndcg_on_summaries_is_that_of_cross_encoders_scores(project, real_data):
    from sentence_transformers import CrossEncoder

    def with_negatives(name, count):
        rows, generator = lines_of(real_data / f"summaries/{name}.jsonl")[:count], random.Random(0)
        others = [generator.sample([other for other in rows if other is not row], 4) for row in rows]
        short = [
            " ".join([*row["target"].split()[-2:], str(n)]) for n, row in enumerate(rows)
        ]  # Whole summaries would all be found.
        return [
            {"query": query, "positive": row["source"], "negatives": [other["source"] for other in own]}
            for query, row, own in zip(short, rows, others, strict=True)
        ]

    name, held = "cross-encoder/ms-marco-MiniLM-L6-v2", with_negatives("eval", 30)
    project.keys |= {"data__train": project.write("train", with_negatives("train", 20)), "task": RERANKER}
    project.keys |= {"data__eval": project.write("eval", held), "model__name": name, "model__max_length": 96}
    run = project.run(train__lr=1e-4)
    before, after = (line["ndcg_at_10"] for line in run.lines("eval"))
    for score, model in ((before, CrossEncoder(name, max_length=96)), (after, CrossEncoder(str(run.path / "final")))):
        each = [model.predict([(row["query"], text) for text in (row["positive"], *row["negatives"])]) for row in held]
        assert score == pytest.approx(sum(1 / math.log2(1 + (own >= own[0]).sum()) for own in each) / len(held))
    assert before != after and max(before, after) < 1


def test_labelled_pairs_are_ranked_with_their_querys_other_rows(project, model_folder):
    pairs = [("a", "cat", 1), ("a", "dog", 0), ("b", "red", 0), ("a", "mat", "1"), ("b", "tree", True), ("c", "on", 0)]
    rows = project.write("rows", [{"query": query, "text": text, "label": flag} for query, text, flag in pairs])
    project.keys |= {"data__train": rows, "data__eval": rows, "model__name": model_folder("bert", template=False)}
    _, train, sets = project.load(task=RERANKER)
    assert [(e.inputs["passages"], e.inputs["right"]) for e in train] == [
        ([text], int(flag)) for _, text, flag in pairs
    ]
    ranked = [(example.inputs["passages"], example.inputs["right"]) for example in sets["eval"]]
    assert ranked == [(["cat", "mat", "dog"], 2), (["mat", "cat", "dog"], 2), (["tree", "red"], 1)]
    task, train, _ = project.load(task=EMBEDDING)
    assert [task.show(example) for example in train] == ["a\n[[cat]]\ndog", "a\n[[mat]]\ndog", "b\n[[tree]]\nred"]

    graded = project.write("graded", [{"query": "a", "positive": "cat", "label": 2}])
    with pytest.raises(UserError, match="'label' is '2'"):
        project.load(task=EMBEDDING, data__train=graded)
    with pytest.raises(UserError, match="needs wrong passages"):
        project.load(task=RERANKER, data__train=project.write("pairs", [{"query": "a", "positive": "cat"}]))


@pytest.mark.slow
def test_no_positive_of_a_query_is_its_negative_in_any_step(project, model_folder, queries):
    rows = [row | {"query": queries[number % 9]["query"]} for number, row in enumerate(queries)]
    use(project, rows, task=EMBEDDING, model__name=model_folder("bert", template=False, initializer_range=0.3))
    model, tokenizer = plain.load(project.keys["model__name"], tf.AutoModel)

    def vector(text):
        return F.normalize(model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1))[0]

    def loss(step):
        right = {
            own["query"]: {text for row in rows if row["query"] == own["query"] for text in row["pos"]} for own in step
        }
        passages = [t for row in step for t in row["pos"] + [t for t in row["neg"] if t not in right[row["query"]]]]
        vectors, terms = {text: vector(text) for text in {*passages, *right}}, []
        for row in step:
            wrong = [text for text in passages if text not in right[row["query"]]]
            for positive in row["pos"]:
                logits = torch.stack([20 * vectors[row["query"]] @ vectors[text] for text in [positive, *wrong]])
                terms.append(-logits.log_softmax(0)[0])
        return torch.stack(terms).mean()

    plain.assert_same_training(project.run(processes=2), plain.train(project, model, loss, 5))


@pytest.mark.parametrize("task", ["recipes.embedding.Embedding", "recipes.reranker.Reranker"])
@pytest.mark.parametrize(("yes", "no"), [("1.00E+00", "0.00E+00"), ("1.00", " 0"), ("Relevant", "irrelevant")])
def test_a_label_is_read_in_any_spelling_and_a_gap_among_labels_is_refused(project, model_folder, task, yes, no):
    rows = [{"query": "the cat", "text": "sat", "label": yes}, {"query": "the cat", "text": "ran", "label": no}]
    project.keys |= {"task": task, "model__name": model_folder("bert", template=False), "data__train": None}
    _, _, sets = project.load(data__eval=project.write("rows", rows))
    assert [example.reference for example in sets["eval"] if example.targets] == ["sat"]
    assert not any(sets["eval"].summary.lost.values())
    for gap in ("n/a", "", None):
        file = project.write("gap", [*rows, {"query": "the cat", "text": "red", "label": gap}])
        with pytest.raises(UserError, match=r"line 3.*must be 1"):
            project.load(data__eval=file)


def test_columns_of_negatives_are_read_in_any_spelling_and_order():
    row = {"Hard-Negative 2": "red", "Query": "the cat", "Positive": "sat", "hard negative 1": "ran"}
    assert read_passages(Fields(Row("here", row), {}, training=True)) == Passages("the cat", ["sat"], ["ran", "red"])
