"""Which tokens are targets, for the shapes of data and the kinds of template in use."""

import pytest
import tiny
from tiny import TOOLS
from tokenizers.processors import TemplateProcessing

from plainloop.errors import UserError
from plainloop.models.chat import Chat
from plainloop.tasks.language_model import mark_targets

ROLES = ["system", "user", "assistant", "user", "assistant"]
TURNS = [{"role": role, "content": text} for role, text in zip(ROLES, "SABCD", strict=True)]
# As Qwen3's does, this writes a thinking block into the last answer only.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def marked(tokenizer, messages, **template_kwargs):
    shown = [mark_targets(tokenizer, t.ids, t.spans) for t in Chat(tokenizer, template_kwargs).encode(messages)]
    return [text.replace("<|im_start|>", "(").replace("<|im_end|>", ")").replace("\n", " ") for text in shown]


def with_bos(template):
    tokenizer = tiny.make_tokenizer(template, bos_token="<|notimestamps|>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|notimestamps|> $A", None, [("<|notimestamps|>", 3)]
    )
    return tokenizer


def test_every_answer_and_its_end_of_turn_is_a_target():
    assert marked(tiny.make_tokenizer(), TURNS) == ["(system S) (user A) (assistant [[B)]] (user C) (assistant [[D)]]"]


def test_a_template_that_rewrites_turns_trains_each_answer_in_its_own_context():
    assert marked(tiny.make_tokenizer(THINKING), TURNS[1:], enable_thinking=False) == [
        "(user A) (assistant <think></think>[[B)]]",
        "(user A) (assistant B) (user C) (assistant <think></think>[[D)]]",
    ]


def test_bos_appears_once():
    assert marked(with_bos("{{ bos_token }}" + tiny.CHATML), TURNS[1:3]) == [
        "<|notimestamps|>(user A) (assistant [[B)]]"
    ]
    assert marked(with_bos(None), TURNS[1:3]) == ["<|notimestamps|>A[[B<|endoftext|>]]"]


def test_eos_is_a_target_when_it_is_also_the_pad_token():
    assert marked(tiny.make_tokenizer(None, pad_token="<|endoftext|>"), TURNS[1:3]) == ["A[[B<|endoftext|>]]"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "never learn to stop"),
        (tiny.CHATML.replace("assistant\n", "helper\n"), "cannot be located"),
        ("{{ raise_exception('No system turn') if messages[0].role == 'system' }}" + tiny.CHATML, "No system turn"),
    ],
)
def test_a_template_that_cannot_give_targets_says_why(template, cause):
    with pytest.raises(UserError, match=cause):
        marked(tiny.make_tokenizer(template), TURNS)


def show(project, rows, **keys):
    task, data, _ = project.load(data__train=project.write("shape", rows), **keys)
    return [task.show(example) for example in data]


def test_the_common_shapes_give_the_same_tokens(project):
    user, assistant = {"role": "user", "content": "Add\n\n1 + 1"}, {"role": "assistant", "content": "2"}
    parts = [{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 + 1"}]
    shapes = [
        {"prompt": user["content"], "completion": 2, "input_ids": "carried along"},
        {"messages": [user, assistant]},
        {"messages": [user | {"content": parts}, assistant | {"tool_calls": None}]},
        {"conversations": [{"from": "human", "value": user["content"]}, {"from": "gpt", "value": "2"}]},
        {"instruction": "Add", "input": "1 + 1", "output": "2"},
        {"instruction": user["content"], "input": "", "output": "2"},
        {"prompt": [user], "completion": [assistant]},
        {"prompt": user["content"], "completion": [user, assistant]},
    ]
    assert (
        show(project, shapes)
        == ["<|im_start|>user\nAdd\n\n1 + 1<|im_end|>\n<|im_start|>assistant\n[[2<|im_end|>]]"] * 8
    )


def test_tool_calls_are_targets_and_their_results_are_not(project):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [TURNS[1], {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "RESULT"}, TURNS[2]]
    rows = [{"messages": messages, "tools": [{"type": "function", "function": {"name": "add"}}]}]
    [text] = show(project, rows, model__chat_template=TOOLS)
    assert text.startswith("add;") and '[[{"name": "add", "arguments": {"a": 1}}<|im_end|>]]' in text
    assert text.count("[[") == 2 and "tool\nRESULT" in text
    with pytest.raises(UserError, match="leaves tool calls out"):
        show(project, rows)


@pytest.mark.parametrize("task", ["causal_lm", "recipes.dpo.Preference", "recipes.reward_model.RewardModel"])
def test_a_started_answer_goes_on_in_the_same_turn(project, task):
    prompt = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a red"}]
    answers = {"completion": " dog"} if task == "causal_lm" else {"chosen": " dog", "rejected": " mat"}
    loaded, data, _ = project.load(
        task=task, data__train=project.write("rows", [{"prompt": prompt} | answers]), data__eval={}
    )
    shown = loaded.show(next(iter(data))).partition("assistant\n")[2]
    assert shown.startswith("a red dog<|im_end|>" if "reward" in task else "a red[[ dog<|im_end|>]]")
