"""Every key of sentence-transformers' files is followed as that library does, before and after saving, or refused."""

import json
import re
import shutil
from contextlib import chdir

import pytest
import tiny
import torch
from harness import load_prepared, save
from task_rows import use

from plainloop.batch import Example, make_batch
from plainloop.errors import UserError
from plainloop.models.sentence_files import GENERAL, TEXT

TEXTS = ["a cat", "the dog sat on the red mat and then ran home " * 4]
STRUCTURED = tiny.CHATML.replace("{{ m.content }}", "{{ task }} {{ m.content[0].text }}")


@pytest.fixture
def project(project):
    use(project, [{"query": TEXTS[0], "positive": TEXTS[1]}, {"query": "a dog", "positive": "a mat"}])
    project.keys["task"] = "recipes.embedding.Embedding"
    return project


def library(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", **options)


def theirs(model):
    return torch.cat([encode(TEXTS, convert_to_tensor=True) for encode in (model.encode_query, model.encode_document)])


def ours(accelerator, project, folder):
    task, *_ = project.load(model__name=str(folder))
    model = load_prepared(accelerator, task).eval()
    texts = [task.sentences.tokenize(text, kind) for kind in ("query", "document") for text in TEXTS]
    examples = [Example({"texts": [text]}, len(text["ids"]), 0) for text in texts]
    return task, model, task.embed(model, make_batch(task.collate, examples))[0].detach()


def decoder(project, template=tiny.CHATML, **settings):
    tiny.save_model(folder := project.folder / "decoder", "llama", **settings)
    tiny.make_tokenizer(template, pad_token="<|endoftext|>").save_pretrained(folder)
    return folder


def edit(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


CASES = {
    "a bare decoder": (tiny.CHATML, None, {}),
    "a chat": (tiny.CHATML, {"max_seq_length": 24}, {"truncate_dim": 8}),
    "parts and lengths": (STRUCTURED, {"query_length": 30, "document_length": 40}, {}),
    "template options": (tiny.CHATML, {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}, {}),
    "plain text": (tiny.CHATML, {"modality_config": None, "processing_kwargs": {"text": {"max_length": 9}}}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_vectors_are_the_librarys_before_and_after_saving(accelerator, project, case):
    template, text, general = CASES[case]
    folder = decoder(project, template)
    if text is not None:
        library(folder, prompts={"query": "the tree", "document": ""}).save(str(folder := project.folder / "saved"))
        if "modality_config" in text:
            text = text | {
                "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
            }
        edit(folder / TEXT, text)
        edit(folder / GENERAL, general)
    task, model, vectors = ours(accelerator, project, folder)
    torch.testing.assert_close(vectors, theirs(library(folder)), atol=1e-4, rtol=1e-4)
    save(task, model, project.folder / "again")
    torch.testing.assert_close(vectors, theirs(library(project.folder / "again")), atol=1e-4, rtol=1e-4)


def test_a_long_model_keeps_its_length_and_other_keys_are_refused(accelerator, project):
    task, model, _ = ours(accelerator, project, decoder(project, max_position_embeddings=8192))
    save(task, model, folder := project.folder / "saved")
    assert json.loads((folder / TEXT).read_text())["max_seq_length"] == 8192
    for number, (file, changes) in enumerate(
        [
            (TEXT, {"query_expansion": {"length": 32}}),
            (TEXT, {"transformer_task": "fill-mask"}),
            (TEXT, {"processing_kwargs": {"text": {"text_pair": "a"}}}),
            (TEXT, {"of_a_later_version": 1}),
            (GENERAL, {"similarity_fn_name": "manhattan"}),
            ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}),
        ]
    ):
        edit((copy := shutil.copytree(folder, project.folder / str(number))) / file, changes)
        with pytest.raises(UserError, match=next(iter(changes))):
            project.load(model__name=str(copy))


@pytest.mark.slow
def test_the_cards_lines_load_an_adapter_with_added_tokens(accelerator, project):
    keys = {"model__name": str(decoder(project)), "model__lora": {"r": 2}, "model__add_tokens": ["red mat"]}
    folder = project.run(train__max_steps=2, **keys).path / "final"
    card, names = (folder / "README.md").read_text(), {}
    assert "library_name: sentence-transformers" in card
    with chdir(folder):
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    torch.testing.assert_close(ours(accelerator, project, folder)[2], theirs(names["model"]), atol=1e-4, rtol=1e-4)
