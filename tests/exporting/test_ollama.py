"""Exports in a real Ollama and a real llama.cpp, each started here on a free local port."""

import re
import urllib.error
from os.path import commonprefix
from types import SimpleNamespace

import plain
import programs
import pytest
import templates
import tiny
import torch
import transformers as tf
from harness import ROOT, Job, lines_of, run_script
from templates import turn

from plainloop.config import Generate
from plainloop.errors import UserError
from plainloop.exporting.modelfile import Inexpressible, modelfile
from plainloop.models.chat import Chat

pytestmark = [pytest.mark.slow, programs.needs_readers]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WRITTEN = ["llama3", "llama3_2", "qwen2_5", "qwen3", "gemma3", "phi3"]
ASKED = ["My lamp from order 512 has not arrived.", "I was charged twice for the radio in order 719."]
CHATS = [[turn("user", text)] for text in ASKED]
CHATS += [[turn("system", "Be brief."), *CHATS[0], turn("assistant", "shipping | lamp | #512"), *CHATS[1]]]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with programs.Server(tmp_path_factory.mktemp("ollama")).running("ollama", "serve") as server:
        yield server


def script(project, name, *arguments):
    job = Job(project.folder, 1, run_script, [str(ROOT / name), *arguments]).wait(600)
    assert job.code == 0, job.output


def modelfile_for(chat):
    return modelfile(chat, SimpleNamespace(options=Generate(stop=['"', "\n\n"]), stop_ids=chat.stop_ids(), penalty=1))


@pytest.mark.parametrize("names", [WRITTEN, templates.NAMES], ids=["some", "all"])
@pytest.mark.in_ci("some")
def test_a_modelfile_gives_our_prompt_or_is_not_written(ollama, project, model_folder, real_data, names):
    script(
        project,
        "export.py",
        model_folder("llama", hidden_size=256, intermediate_size=256, head_dim=64, max_position_embeddings=8192),
        "out",
    )
    ollama.create("weights", project.folder / "out/Modelfile")
    odd = ' \n{{ .System }} """ \\ é <b>\n'
    chats = [*CHATS, [turn("user", odd)], [turn("system", odd), turn("user", "a"), turn("assistant", odd), *CHATS[0]]]
    refused = []
    for name in names:
        chat = Chat(templates.tokenizer_for(name), {})
        try:
            text = modelfile_for(chat)
        except (Inexpressible, UserError):
            refused.append(name)
            continue
        (file := project.folder / "Modelfile").write_text(text.replace("FROM .", "FROM weights"))
        ollama.create("template", file)
        for messages in chats:
            try:
                ours = chat.render(messages, as_prompt=True)
            except UserError:
                with pytest.raises(urllib.error.HTTPError):
                    ollama.chat("template", messages, 8192, _debug_render_only=True)
            else:
                found = ollama.chat("template", messages, 8192, _debug_render_only=True)["_debug_info"][
                    "rendered_template"
                ]
                assert found == ours, name
    print("Refused:", refused)
    assert not set(WRITTEN) & set(refused)


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHATML.replace("m.content", "m.content | upper"),
        tiny.CHATML.replace("m.role", "m.role ~ loop.index"),
        "{{ strftime_now('%H') }}" + tiny.CHATML,
        "{{ strftime_now('%Y') | int - 1 }}" + tiny.CHATML,
    ],
)
def test_a_template_that_go_cannot_express_is_refused(template):
    with pytest.raises(Inexpressible):
        modelfile_for(Chat(tiny.make_tokenizer(template), {}))


NEW_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }}: {{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>ASSISTANT:{{ ' ' }}{% endif %}"
)
SHORT = {"train__max_steps": 2, "train__batch_size": 4, "data__eval": {}, "eval__group_by": []}
RUNS = {
    "untrained": None,
    "demo": {},
    "lora": SHORT | {"model__lora": {}, "train__lr": 1e-3},
    "base": SHORT | {"model__name": "HuggingFaceTB/SmolLM2-135M", "model__chat_template": NEW_TEMPLATE},
}


def parting_gap(folder, chat, ours, theirs):
    """Between the logits of the first tokens in which two answers differ. Half precision can turn a near tie."""
    model, tokenizer = plain.load(folder)
    ours, theirs = (tokenizer(text + tokenizer.eos_token)["input_ids"] for text in (ours, theirs))
    shared = len(commonprefix([ours, theirs]))
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    logits = model(torch.tensor([prompt + ours[:shared]])).logits[0, -1]
    print(gap := abs(logits[ours[shared]] - logits[theirs[shared]]).item())
    return gap


@pytest.mark.parametrize("case", RUNS)
@pytest.mark.in_ci("untrained")
def test_ollama_and_llama_cpp_give_the_answers_of_predict_py(ollama, project, real_data, case):
    project.seconds, project.keys = 1800, {"config": str(ROOT / "configs/causal_lm.yaml"), "threads": 1}
    (project.folder / "samples").symlink_to(ROOT / "samples")
    source = CHAT if RUNS[case] is None else str(project.run(report=False, **RUNS[case]).path / "final")
    script(project, "export.py", source, "out", "--threads=1")
    chats = project.write("chats", [{"messages": messages} for messages in CHATS])
    script(project, "predict.py", source, chats, "answers.jsonl", "--eval.generate.max_new_tokens=16")
    tokenizer = tf.AutoTokenizer.from_pretrained(project.folder / "out")
    counts = [len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in CHATS]
    wanted = [line["prediction"] for line in lines_of(project.folder / "answers.jsonl")]

    def check(answers, their_counts):
        assert their_counts == counts
        for chat, ours, theirs in zip(CHATS, wanted, answers, strict=True):
            assert ours == theirs or parting_gap(project.folder / "out", chat, ours, theirs) < 0.05

    ollama.create(case, project.folder / "out/Modelfile")
    replies = [ollama.chat(case, chat) for chat in CHATS]
    check([reply["message"]["content"] for reply in replies], [reply["prompt_eval_count"] for reply in replies])

    [gguf] = re.findall(r"(?m)^FROM (.*)", ollama.post("/api/show", model=case)["modelfile"])
    llama = programs.Server(project.folder)
    flags = ["--model", gguf, "--port", str(llama.port), "--threads", "1", "--ctx-size", "512", "--jinja"]
    with llama.running("llama-server", *flags, ready="/health"):
        replies = [llama.post("/v1/chat/completions", messages=chat, temperature=0, max_tokens=16) for chat in CHATS]
    check([r["choices"][0]["message"]["content"] for r in replies], [r["usage"]["prompt_tokens"] for r in replies])
