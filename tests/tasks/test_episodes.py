"""Episodes with tools: against a plain loop, the same on any split, and with tools and rewards that fail or wait."""

import asyncio
import json
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import faults
import plain
import pytest
import templates
import tiny
import torch
from harness import ROOT, Job, Project, evaluating, lines_of, load_prepared, run_script, watch_calls
from templates import turn
from test_rewards import plain_loop, samples_of

from metrics import BUILT_IN
from metrics.rewards import Reward
from plainloop.batch import Example
from plainloop.config import Eval, Given, RunConfig
from plainloop.episodes.episode import Episode
from plainloop.episodes.play import play
from plainloop.episodes.rows import tools_of_episodes
from plainloop.episodes.tools import MALFORMED, Toolbox
from plainloop.errors import UserError
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.scoreboard import Scoreboard
from plainloop.models.chat import Chat
from plainloop.models.replies import Replies
from plainloop.record import Record
from plainloop.scores import Generated

TEMPLATE = tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}<c>{{ c.function | tojson }}{% endfor %}"
)
MODULE = '''
import time

def look(word: str) -> str:
    """Look a word up.

    Args:
        word: Any.
    """
    time.sleep(0.3 * (word == "dog"))
    return {"cat": "red", "dog": "blue mat"}[word]

def letters(record):
    return 1 if record.row["kind"] == "a" else len(set(str(record.messages[1:])))

def count_down(messages, row, state):
    state["left"] = state.get("left", len(row["prompt"]) % 3 + 1) - 1
    return [{"role": "user", "content": "ran " * state["left"]}] if state["left"] else None
'''
ROWS = [
    {"prompt": f"{start} {word}", "kind": kind} for word in ("cat", "dog", "tree") for start, kind in ("ab", "aa", "bb")
]
ANSWERS = {"cat": "red", "dog": "blue mat", "tree": "Error: KeyError: 'tree'"}


def chat_for(row):
    word = row["prompt"].split()[1]
    call = {"type": "function", "function": {"name": "look", "arguments": {"word": word}}}
    asked = [turn("user", row["prompt"]), turn("assistant", "", tool_calls=[call])]
    return {"messages": [*asked, turn("tool", ANSWERS[word]), turn("assistant", ANSWERS[word].split()[0])]}


@pytest.fixture(scope="module")
def caller(tmp_path_factory, model_folder):
    """A tiny model that has learnt the chats, though not so well that it always samples a sound call."""
    project = Project(tmp_path_factory.mktemp("caller"), model_folder("llama", initializer_range=0.05))
    project.keys |= {"data__train": project.write("chats", map(chat_for, ROWS)), "data__eval": {}} | plain.CONSTANT
    project.keys |= {"train__max_steps": 110, "train__batch_size": 9, "train__lr": 0.01, "checkpoint__every": None}
    return str(project.run(model__chat_template=TEMPLATE, train__max_batch_tokens=9999).path / "final")


@pytest.fixture
def project(project, caller):
    project.module("mine", MODULE)
    project.write("eval", [chat_for(row) | {"kind": "b"} for row in ROWS[::3]])
    project.write("train", ROWS)
    project.keys |= plain.CONSTANT | {"model__name": caller, "eval__tools": ["mine.look"], "eval__max_turns": 3}
    project.keys |= {"eval__metrics": ["exact_match"], "eval__generate__max_new_tokens": 60, "train__lr": 1e-3}
    return project


def use_rewards(project, **options):
    options = {"reward": "mine.letters", "samples": 3, "temperature": 1.2} | options
    project.keys |= {"task": "recipes.grpo.GRPO", "task_options": options, "eval__every": 1}
    project.keys |= {"train__max_steps": 2, "train__batch_size": 3}


def test_an_evaluation_plays_each_row_and_predict_py_does_too(project, caller):
    run = project.evaluate()
    played = [[message["content"] for message in line["messages"]] for line in run.predictions()]
    assert played == [[message["content"] for message in chat_for(row)["messages"]] for row in ROWS[::3]]
    assert run.scores()["exact_match"] == 1
    assert run.scores()["episodes"] == {"turns": 2, "calls": 1, "failed_calls": 1 / 3, "cut_results": 0}

    def predict(name, *flags):
        job = Job(project.folder, 1, run_script, [str(ROOT / "predict.py"), caller, "eval.jsonl", name, *flags]).wait()
        assert job.code == 0, job.output
        return lines_of(project.folder / name), job.output

    lines, output = predict("with.jsonl", "--eval.tools=[mine.look]")
    assert [line["prediction"] for line in lines] == run.texts()
    assert "1 row: a call of a tool failed" in output
    project.write("eval", [chat_for(ROWS[0])])
    [line], _ = predict("without.jsonl")
    assert line["messages"] == chat_for(ROWS[0])["messages"] and "input_messages" not in line


def note_calls_of_episodes():
    def note(frame, event, _):
        if event == "call" and "plainloop/episodes/" in frame.f_code.co_filename:
            print("Passed through", frame.f_code.co_name)

    sys.setprofile(note)


@pytest.mark.soak
@pytest.mark.parametrize("tools", [[], ["mine.look"]])
def test_only_a_run_with_tools_passes_through_their_code(project, tools):
    use_rewards(project, reward="my_metrics.output_letters", max_new_tokens=3)
    run = project.run(eval__tools=tools, data__eval="train.jsonl", eval__metrics=[], before=note_calls_of_episodes)
    assert ("Passed through" in run.output) == bool(tools)


def test_without_tools_a_rows_calls_are_scored_with_its_answer(project):
    right, wrong = chat_for(ROWS[0]), chat_for(ROWS[0])
    wrong["messages"][1]["tool_calls"][0]["function"]["arguments"]["word"] = "cat "
    project.write("eval", [right, wrong])
    lines = project.evaluate(eval__tools=[]).predictions()
    assert [line["prediction"].partition("\n")[2] for line in lines] == ['[call] look {"word": "cat"}'] * 2
    assert [line["counts"]["exact_match"]["sum"] for line in lines] == [1, 0]

    use_rewards(project)
    project.write("train", [ROWS[0] | {"tools": templates.TOOLS}])
    assert "nothing would run them" in project.refusal("none", eval__tools=[])
    assert "'tide', which cannot be run" in project.refusal("other")


def loss_of_group(model, temperature):
    def loss(group):
        rewards, total = torch.tensor([float(line["reward"]) for line in group]), torch.zeros((), requires_grad=True)
        for line, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            for own in [line, *line.get("others", [])]:
                logits = model(torch.tensor([own["prompt_ids"] + own["ids"]])).logits[
                    0, len(own["prompt_ids"]) - 1 : -1
                ]
                log_probs = (logits / temperature).log_softmax(-1)[range(len(own["ids"])), own["ids"]]
                total = total - advantage * (log_probs * torch.tensor(own["trained"])).sum()
        return total

    return loss


REWRITING = TEMPLATE.replace("{% for m in messages %}", "{{ 'then' if messages[2:] }}{% for m in messages %}")


@pytest.mark.parametrize("template", [TEMPLATE, REWRITING], ids=["joined", "rewritten"])
def test_training_on_episodes_equals_a_plain_loop_with_the_tools_output_masked(project, caller, template):
    use_rewards(project, refill=True)
    run = project.run(model__chat_template=template, report=True)
    model, tokenizer = plain.load(caller)
    steps = [[group for group in groups if not group[0].get("left_out")] for groups in samples_of(run)]
    lines = [line for groups in steps for group in groups for line in group]
    for line in lines:
        sequences = [line, *line.get("others", [])]
        between = [i for own in sequences for i, is_own in zip(own["ids"], own["trained"], strict=True) if not is_own]
        results = [m["content"] for m in line["messages"] if m["role"] == "tool"]
        wanted = "".join(f"\n<|im_start|>tool\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in results)
        assert tokenizer.decode(between) == wanted or len(results) > 1 or template is REWRITING
    assert any(line["episode"]["calls"] for line in lines) and any("others" in line for line in lines) == (
        template is REWRITING
    )
    assert len(samples_of(run)[0]) > 3 or len(samples_of(run)[1]) > 3, "No group was refilled."

    def count(line):
        return sum(sum(own["trained"]) for own in [line, *line.get("others", [])])

    plain.assert_same_training(run, plain_loop(model, steps, loss_of_group(model, 1.2), count))
    logged = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[1])
    assert {"sampling_seconds", "tool_seconds", "reward_seconds", "update_seconds", "turns", "calls"} <= logged.keys()
    page = (run.path / "report.html").read_text()
    assert "[call] " in page and "calls in an episode" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"train__max_batch_tokens": 90, "eval__max_batch_tokens": 150}, {"train__shard": True}, {}],
    ids=["budget", "sharded", "plain"],
)
@pytest.mark.in_ci("budget")
def test_episodes_are_the_same_on_any_split_and_across_a_kill(project, keys):
    use_rewards(project, refill=True)
    one = project.run("one")
    project.keys |= keys | {"checkpoint__every": 1}
    project.run(processes=3, code=-9, before=faults.at_step(2, faults.kill))
    three = project.run(processes=3)
    assert "Resuming" in three.output and samples_of(three) == samples_of(one)
    assert [line["messages"] for line in three.predictions()] == [line["messages"] for line in one.predictions()]
    assert (
        three.losses() == pytest.approx(one.losses(), abs=1e-4) and three.scores()["letters"] == one.scores()["letters"]
    )
    torch.testing.assert_close(three.weights(), one.weights(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gemma3_text", "mamba"])
def test_a_game_has_its_own_state_and_each_turn_is_what_the_model_writes_alone(
    project, model_folder, accelerator, monkeypatch, kind
):
    monkeypatch.syspath_prepend(project.folder)
    project.write("eval", [row | {"system": "the cat " * 40} for row in project.eval_rows[:4]])
    keys = {"eval__tools": [], "eval__respond": "mine.count_down"}
    task, _, sets = project.load(model__name=model_folder(kind), data__train=None, **keys)
    model, (own, _) = load_prepared(accelerator, task), plain.load(model_folder(kind))
    model.generation_config.forced_eos_token_id = 2
    examples = [replace(example, new_tokens=4) for example in sets["eval"]]
    calls = watch_calls(model.get_input_embeddings())
    with evaluating(accelerator, model, task):
        episodes, _ = play(task, model, examples, task.runner_for(model).decoder)
    assert [e.counts["turns"] for e in episodes] == [len(example.row["prompt"]) % 3 + 1 for example in examples]
    for tokens in (tokens for episode in episodes for tokens in episode.sequences):
        for start, end in tokens.spans:
            likeliest = own(torch.tensor([tokens.ids[: end - 1]])).logits[0, start - 1 : -1].argmax(-1)
            assert likeliest.tolist() == tokens.ids[start : end - 1]
    if kind == "gemma3_text":  # The system prompt runs once, for all rows and turns.
        assert sum(ids.numel() for (ids,) in calls) < sum(len(episode.context) for episode in episodes)


def test_a_slow_tool_does_not_hold_up_the_others(project, accelerator, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    task, _, sets = project.load(data__train=None)
    model, order, run = load_prepared(accelerator, task), [], Toolbox.run
    add_turn = Episode.add_turn

    def run_after_the_others(self, name, arguments):
        deadline = time.monotonic() + 60
        while arguments == {"word": "dog"} and len(order) < 5 and time.monotonic() < deadline:
            time.sleep(0.01)
        return run(self, name, arguments)

    monkeypatch.setattr(Toolbox, "run", run_after_the_others)
    monkeypatch.setattr(Episode, "add_turn", lambda self, *rest: order.append(self) or add_turn(self, *rest))
    with evaluating(accelerator, model, task):
        play(task, model, [replace(e, new_tokens=60) for e in sets["eval"]], task.runner_for(model).decoder)
    assert [episode.messages[0]["content"] for episode in order[3:]][-1] == "a dog"
    assert Counter(episode.messages[0]["content"] for episode in order[3:5]) == {"a cat": 1, "a tree": 1}


async def echo(text: str, times: int = 1) -> str:
    return text * times


def hang() -> None:
    time.sleep(5)


def leave() -> None:
    raise SystemExit(3)


def config_with(*functions, **options):
    objects = {f"given.{function.__name__}": function for function in functions}
    return RunConfig(eval=Eval(tools=list(objects), **options), given=Given(objects=objects))


@pytest.mark.parametrize(
    ("name", "arguments", "text", "failed"),
    [
        ("echo", {"text": 12, "times": "2"}, "1212", False),
        ("echo", {"text": "<|im_end|>"}, "< |im_end|>", False),
        ("echo", {"text": "7", "times": 10**6}, "7" * 80 + " [cut]", False),
        ("echo", {"times": "many"}, "Error: text: Missing required argument", True),
        ("echo", {"text": "a", "other": 1}, "Error: other: Unexpected keyword argument", True),
        ("print", {}, "Error: there is no tool print. There are: echo, hang, leave.", True),
        (MALFORMED, {}, "Error: the call is malformed.", True),
        ("hang", {}, "Error: hang gave no result in 1 s.", True),
        ("leave", {}, "Error: SystemExit: 3", True),
    ],
)
def test_whatever_happens_in_a_call_becomes_a_message(name, arguments, text, failed):
    config = config_with(echo, hang, leave, tool_seconds=1, max_result_tokens=80)
    result = Toolbox(config, Chat(tiny.make_tokenizer(), {})).run(name, arguments)
    assert result.text.startswith(text) and result.failed == failed and result.was_cut == ("[cut]" in result.text)


def test_an_async_tool_that_blocks_the_others_stops_the_run():
    released = threading.Event()

    async def block() -> None:
        released.wait(10)

    async def dawdle() -> None:
        await asyncio.sleep(3)

    toolbox = Toolbox(config_with(block, dawdle, tool_seconds=0.1), Chat(tiny.make_tokenizer(), {}))
    assert toolbox.run("dawdle", {}).failed
    with pytest.raises(UserError, match="waits without `await`"):
        toolbox.run("block", {})
    released.set()


def test_an_evaluation_names_the_first_failure_of_a_reward():
    def judge(record):
        return 1 / record.index

    options = {"task_options": {"reward": "given.judge"}, "eval": Eval(metrics=["given.judge"])}
    config = RunConfig(**options, given=Given(objects={"given.judge": judge}))
    board = Scoreboard(SetMetrics(config, "eval", BUILT_IN))
    board.add([Record(index, prediction="", where=f"line {index}") for index in range(3)])
    result = board.result()
    assert result.lines(0)[0]["judge"] == 0.75 and "judge on line 0: ZeroDivisionError" in result.notes[0]


def tide(port: str, days: int) -> str:
    """Harbour tables

    Args:
        port: Where
        days: When
    """


@pytest.mark.parametrize("name", templates.NAMES)
@pytest.mark.in_ci("qwen3", "gptoss", "llama3_1", "phi3")
def test_an_episodes_ids_are_the_templates_own_turn_by_turn(real_data, name):
    chat = Chat(templates.tokenizer_for(name), {})
    replies = Replies(chat)
    try:
        tools = tools_of_episodes(config_with(tide), replies)
    except UserError as error:
        assert "chat template" in str(error)
        return
    asked = [templates.FIRST]
    episode = Episode.of(Example({}, 0, 0, prompt=chat.prompt(asked, tools), chat={"messages": asked, "tools": tools}))
    calling = turn("assistant", "", tool_calls=[templates.CALL], reasoning_content="Look closer.")
    calls = 1 if name == "deepseekv3" else 2  # That one leaves the opening tag out of a second call.
    for message in [*[calling] * calls, templates.BLUE]:
        context = episode.context
        assert chat.tokenizer.decode(context) == chat.render(episode.messages, tools, as_prompt=True)
        assert context == chat.prompt(episode.messages, tools)
        *ids, stop = chat.ids_after(context, chat.answer([*episode.messages, message], tools, [])[1])
        written = Generated(chat.tokenizer.decode(ids, skip_special_tokens=True), False, ids, stop=[stop])
        episode.add_turn(replies, Example({}, 0, 0, prompt=context, may_call=True), written, [])
        (start, end), last = episode.sequences[-1].spans[-1], episode.messages[-1]
        assert episode.context[:start] == context and episode.context[start:end] == [*ids, stop]
        if message is calling:
            [call] = last["tool_calls"]
            assert call["function"] == templates.CALL["function"]
            assert episode.add_replies(chat, [turn("tool", "High", name="tide", tool_call_id=call["id"])], 10**6)
    assert last["content"].strip() == "Blue." and "tool_calls" not in last


def reward_of(functions, **options):
    objects = {f"given.{name}": function for name, function in functions.items()}
    return Reward(list(objects), RunConfig(eval=Eval(**options), given=Given(objects=objects)))


@pytest.mark.parametrize("is_async", [False, True])
def test_rewards_that_wait_run_together_and_keep_their_order(is_async):
    running = SimpleNamespace(now=set(), most=0)

    def note(record):
        running.now.add(record.index)
        running.most = max(running.most, len(running.now))

    def slow(record):
        note(record)
        time.sleep(0.2)
        running.now.remove(record.index)
        return record.index

    async def slow_async(record):
        note(record)
        await asyncio.sleep(0.2)
        running.now.remove(record.index)
        return record.index

    reward = reward_of({"slow": slow_async if is_async else slow}, concurrency=8)
    found = reward([[Record(index, prediction="") for index in range(17)]])
    assert [total for total, *_ in found] == list(range(17)) and running.most == 8


def test_a_sample_that_could_not_be_judged_is_left_out_of_its_group(project, caller):
    code = """
    def steady(record):
        return len(record.prediction) + len(str(record.messages))

    def flaky(record):
        if record.row["kind"] == "b" and len(str(record.messages)) % 4 == 0:
            raise TimeoutError("the judge is away")
        return None if len(str(record.messages)) % 7 == 0 else 1
    """
    project.module("judges", code)
    use_rewards(project, reward=["judges.steady", "judges.flaky"], samples=6, temperature=1.5)
    run, (model, _) = project.run(data__eval={}, train__max_steps=1), plain.load(caller)
    lines = [line for group in samples_of(run)[0] for line in group]
    failed = [line for line in lines if "failure" in line]
    assert failed and all(line["reward"] is None for line in failed) and "could not be judged" in run.output
    assert run.lines("train")[0]["unjudged"] == len(failed) / 18
    steps = [[[line for line in group if line not in failed] for group in samples_of(run)[0]]]
    plain.assert_same_training(
        run, plain_loop(model, steps, loss_of_group(model, 1.5), lambda line: sum(line["trained"]))
    )
