"""task: multimodal on pictures, against each model's own result for each row alone."""

import base64
import io
import json
import random
import re
import shutil
from importlib.util import find_spec

import datasets
import numpy as np
import pytest
import seeing
import soundfile
import tiny
import torch
from harness import ROOT, load_prepared
from PIL import Image
from seeing import turn

from eval_loop import evaluate
from plainloop.data.pictures import read_picture
from plainloop.data.rows import make_row

NEEDS_TORCHVISION = pytest.mark.skipif(not find_spec("torchvision"), reason="This processor needs torchvision.")
MISTRAL = pytest.param("mistral3", marks=NEEDS_TORCHVISION)
QWENS = [pytest.param(kind, marks=NEEDS_TORCHVISION) for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")]


@pytest.fixture
def pictures(project, model_folder):
    """Four of unlike sizes, saved as 0.png to 3.png."""
    project.keys |= {"task": "multimodal", "model__name": model_folder("llava"), "eval__generate__always": True}
    project.keys |= {"eval__generate__max_new_tokens": 5}
    generator = random.Random(0)
    drawn = [seeing.draw(seeing.SHAPES[n % 3], generator, (24 + 16 * n, 56 - 8 * n)) for n in range(4)]
    for number, picture in enumerate(drawn):
        picture.save(project.folder / f"{number}.png")
    return drawn


def mixed_rows(a, b, c, d):
    """Rows as users write them, and the conversations that they stand for."""
    first, second = {"type": "image", "image": "2.png"}, {"type": "image_url", "image_url": {"url": "3.png"}}
    chat = [
        *({"role": "user", "content": "a dog"}, {"role": "assistant", "content": "ran home"}),
        *({"role": "user", "content": [first, {"type": "text", "text": "red"}]}, {"role": "assistant", "content": "a"}),
        *({"role": "user", "content": [{"type": "text", "text": "and"}, second]}, {"role": "gpt", "content": "a mat"}),
    ]
    rows = [
        {"image": "0.png", "prompt": "the cat", "completion": "sat on the mat"},
        {"prompt": "a blue tree ran", "completion": "home"},
        {"images": ["1.png", "3.png"], "prompt": "a <image> on <image>", "completion": "then quickly"},
        {"messages": chat},
        {"image": "3.png", "prompt": "the cat", "completion": "sat on the mat"},
    ]
    turns = [
        [(a, "the cat"), ("sat on the mat",)],
        [("a blue tree ran",), ("home",)],
        [("a ", b, " on ", d), ("then quickly",)],
        [("a dog",), ("ran home",), (c, "red"), ("a",), ("and", d), ("a mat",)],
        [(d, "the cat"), ("sat on the mat",)],
    ]
    return rows, [[turn("assistant" if n % 2 else "user", *p) for n, p in enumerate(parts)] for parts in turns]


def assert_own_results(run, folder, conversations, new_tokens=5, **options):
    losses, counts, texts = zip(*seeing.own_results(folder, conversations, new_tokens, **options), strict=True)
    assert [line["loss"] for line in run.predictions()] == pytest.approx(losses, rel=1e-4)
    assert [line["tokens"] for line in run.predictions()] == list(counts) and run.texts() == list(texts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llava", "llava_next", "gemma3", MISTRAL, *QWENS])
@pytest.mark.in_ci("gemma3")
def test_loss_and_text_are_the_models_own_on_any_split(project, model_folder, pictures, kind):
    rows, conversations = mixed_rows(*pictures)
    project.keys |= dict.fromkeys(["data__train", "data__eval"], project.write("rows", rows))
    project.keys |= {"model__name": model_folder(kind), "train__batch_size": 2}
    one, two = project.run(), project.run("two", 2, train__max_batch_tokens=1, eval__max_batch_tokens=1)
    assert_own_results(one, one.path / "final", conversations)
    assert one.losses() == pytest.approx(two.losses(), abs=1e-4) and one.texts() == two.texts()
    assert abs(one.predictions()[0]["loss"] - one.predictions()[4]["loss"]) > 0.01  # The picture matters.
    assert [one.scores(modality=name)["examples"] for name in ("image", "text")] == [4, 1] and "Note" not in one.output


@pytest.mark.parametrize("way", ["alone", "unlabelled"])
def test_rows_that_run_alone_and_rows_with_no_answer(project, model_folder, pictures, way):
    rows, conversations = mixed_rows(*pictures)
    project.keys["model__name"] = folder = model_folder("gemma3")
    project.module(
        "alone",
        """
        from plainloop.tasks.multimodal import Multimodal
        class Alone(Multimodal):
            def prepare(self, model):
                self.runner_for(model).batches_up_to = 0
        """,
    )
    if way == "alone":
        run = project.evaluate(data__eval=project.write("rows", rows), task="alone.Alone")
        return assert_own_results(run, folder, conversations)
    del rows[3], conversations[3]
    bare = project.write("rows", [{key: value for key, value in row.items() if key != "completion"} for row in rows])
    assert project.evaluate(data__eval=bare).texts() == [t for *_, t in seeing.own_results(folder, conversations, 5)]


@pytest.mark.parametrize("kind", ["llava", "gemma3", "audio"])
def test_a_tower_runs_once_for_the_loss_and_the_text(project, model_folder, pictures, accelerator, kind):
    soundfile.write(project.folder / "0.wav", np.sin(np.arange(16000) / 9), 16000)
    row = {"prompt": "the cat", "completion": "sat"} | ({"audio": "0.wav"} if kind == "audio" else {"image": "0.png"})
    name = str(ROOT / "samples/tiny-audio-chat") if kind == "audio" else model_folder(kind)
    task, _, sets = project.load(model__name=name, data__eval=project.write("rows", [row, row]))
    model, calls = load_prepared(accelerator, task), []
    first_layer = next(part for part in model.modules() if isinstance(part, torch.nn.Conv1d | torch.nn.Conv2d))
    first_layer.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    result = evaluate(accelerator, model, task, sets["eval"])
    assert calls == [2] and "cut_off" in result.scores
    assert not any("forward" in vars(part) or "get_image_features" in vars(part) for part in model.modules())


@pytest.mark.parametrize("mixed", [False, True])
def test_a_run_knows_its_pictures_by_their_content(project, pictures, mixed):
    (first := project.folder / "first").mkdir()
    pictures[0].save(first / "a.bmp")
    tiny.write_rows(first / "rows.jsonl", [{"image": "a.bmp", "prompt": "the cat", "completion": "sat"}])
    others, project.keys["data__eval"] = ["train.jsonl"] * mixed, {}
    project.run(data__train=[*others, "first/rows.jsonl"], train__max_steps=1)
    project.keys["data__train"] = [*others, "moved/rows.jsonl"]
    moved = shutil.copytree(first, project.folder / "moved", copy_function=shutil.copy)  # With new times.
    assert "Resuming" in project.run(train__max_steps=2).output
    pictures[0].rotate(180).save(moved / "a.bmp")  # As many bytes as before.
    assert "data.train: other pictures or clips" in project.refusal(train__max_steps=3)


def test_a_name_that_starts_with_a_tilde_is_a_name(project, pictures, monkeypatch):
    monkeypatch.chdir(project.folder)
    pictures[0].save(project.folder / "~copy.png")
    file = project.write("rows", [{"image": "~copy.png", "prompt": "the cat", "completion": "sat"}])
    (project.folder / file).rename(project.folder / "~rows.jsonl")
    [example] = project.load(data__eval="~rows.jsonl")[2]["eval"]
    assert example.inputs["image"] == str(project.folder / "~copy.png")


def test_every_way_to_hold_a_picture_gives_the_same_row(project, pictures):
    raw, row = (project.folder / "1.png").read_bytes(), {"prompt": "the cat", "completion": "sat"}
    text, answer = {"type": "text", "text": "the cat"}, {"role": "assistant", "content": "sat"}
    inline = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(raw).decode()}"}}
    llava = [{"from": "human", "value": "<image>\nthe cat"}, {"from": "gpt", "value": "sat"}]
    by_place = [{"role": "user", "content": [{"type": "image"}, text]}, turn("assistant", "sat")]
    lines = [row | {"image": "1.png"}, {"messages": [{"role": "user", "content": [inline, text]}, answer]}]
    lines += [{"conversations": llava, "image": "1.png"}, make_row("", row | {"image": pictures[1]}).data]
    lines += [
        row | {"image": held} for held in (base64.b64encode(raw).decode(), {"bytes": base64.b64encode(raw).decode()})
    ]
    sets = {"lines": project.write("lines", lines)}
    datasets.Dataset.from_list([row | {"image": raw}]).to_parquet(project.folder / "bytes.parquet")
    datasets.Dataset.from_list([row | {"image": pictures[1]}]).to_parquet(project.folder / "feature.parquet")
    datasets.Dataset.from_list([{"messages": by_place, "images": [pictures[1]]}]).save_to_disk(project.folder / "trl")
    cell = json.dumps(by_place).replace('"', '""')
    (project.folder / "table.csv").write_text(f'messages,images\n"{cell}","[""1.png""]"\n')
    sets |= {name.partition(".")[0]: name for name in ("bytes.parquet", "feature.parquet", "trl", "table.csv")}
    run = project.evaluate(data__eval=sets)
    [(loss, *_)] = seeing.own_results(
        project.keys["model__name"], [[turn("user", pictures[1], "the cat"), answer | turn("assistant", "sat")]], 1
    )
    assert [line["loss"] for name in sets for line in run.predictions(name)] == pytest.approx([loss] * 10, rel=1e-4)


@pytest.mark.parametrize("limit", [12, 30, 45, 60, 75])
def test_truncation_never_cuts_through_a_picture(project, pictures, limit):
    rows, _ = mixed_rows(*pictures)
    project.keys |= {"data__train": None, "data__too_long": "truncate"}
    rows.append({"prompt": "a", "completion": "a"})
    whole = {example.index: example for example in project.load(data__eval=project.write("rows", rows))[2]["eval"]}
    task, _, sets = project.load(data__eval=project.write("rows", rows), model__max_length=limit + 6)
    for example in sets["eval"]:
        ids, own = example.inputs["input_ids"], whole[example.index].inputs["input_ids"]
        files = example.inputs.get("image", [])
        assert ids == own[: len(ids)] and len(ids) <= limit + 6 and bool(example.too_long) == (len(own) > limit + 6)
        assert ids.count(task.chat.processor.image_token_id) == 16 * (1 if isinstance(files, str) else len(files))
        assert not (files and example.prompt) or example.prompt == whole[example.index].prompt
    summary = sets["eval"].summary
    assert summary.examples + summary.lost["no_target"] == len(rows)


def test_bad_pictures_are_listed_before_step_1(project, pictures):
    rows = [{"image": f"{n}.png", "prompt": "a", "completion": "b"} for n in range(4)]
    project.load(data__train=project.write("train", rows))  # The cache must not hide them.
    (project.folder / "0.png").unlink()
    (project.folder / "1.png").write_bytes((project.folder / "1.png").read_bytes()[:120])
    Image.new("1", (11_000, 10_000)).save(project.folder / "2.png")
    assert re.findall(r"line (\d): [^\n]*(not exist|cannot read|over the limit)", project.refusal()) == [
        *(("1", "not exist"), ("2", "cannot read"), ("3", "over the limit"))
    ]
    odd = [{"image": "https://example.invalid/a.png"}, {"image": "3.png", "prompt": "<image><image>"}]
    odd += [{"prompt": "<image>"}, {"audio": "a.wav"}, {"image": "x" * 5000}]
    message = project.refusal(data__train=project.write("odd", [{"prompt": "a", "completion": "b"} | r for r in odd]))
    assert all(
        cause in message
        for cause in ("nothing is downloaded", "places for 2", "has no file", "takes none", "xxx does not")
    )
    assert "Did you mean 'do_resize'" in project.refusal(model__processor_kwargs={"do_resiez": False})


def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path):
    upright = seeing.draw("triangle", random.Random(0), (40, 24))
    (exif := Image.Exif())[274] = 6  # The camera lay on its side.
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert read_picture(str(tmp_path / "turned.png")).tobytes() == upright.tobytes()
    assert read_picture(make_row("", {"a": Image.open(tmp_path / "turned.png")}).data["a"]).size == (40, 24)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((2, 2), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert [read_picture(str(tmp_path / f"{n}.png")).getpixel((0, 0)) for n in ("clear", "deep")] == [
        (255,) * 3,
        (128,) * 3,
    ]


@pytest.mark.slow
@pytest.mark.soak
def test_a_model_learns_to_name_drawn_shapes_and_the_report_shows_them(project, model_folder):
    for name, count, seed in (("train", 48, 0), ("eval", 12, 1)):
        project.write(name, seeing.shape_rows(project.folder, count, seed))
    project.keys |= {"task": "multimodal", "model__name": model_folder("llava", initializer_range=0.05)}
    project.keys |= {"eval__metrics": ["exact_match"], "eval__generate__max_new_tokens": 9, "train__batch_size": 12}
    project.keys |= {"train__max_steps": 150, "train__lr": 0.004, "train__warmup": 10}
    one, two = project.run(report=True), project.run("two", 2)
    assert one.lines("eval")[0]["exact_match"] == 0 and one.scores()["exact_match"] == 1 and one.texts() == two.texts()
    assert one.losses() == pytest.approx(two.losses(), abs=1e-4)
    cards = (one.path / "report.html").read_text().partition('class="every"')[0]  # The full list has no pictures.
    shown = re.findall(r'\[1-(\d+).png\]|base64,([^"]+)"', cards)
    for (_, jpeg), (number, _) in zip(shown[::2], shown[1::2], strict=True):
        seen, own = Image.open(io.BytesIO(base64.b64decode(jpeg))), Image.open(project.folder / f"1-{number}.png")
        assert np.abs(np.asarray(seen, float) - np.asarray(own, float)).mean() < 6
    assert len(shown) >= 10


@pytest.mark.soak
def test_smolvlm(project, pictures, real_data):
    name, small = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 512}}
    big = [picture.resize((picture.width * 8, picture.height * 8)) for picture in pictures]
    for number, picture in enumerate(big):
        picture.save(project.folder / f"{number}.png")
    rows, conversations = (part[:3] for part in mixed_rows(*big))
    keys = {
        "model__name": name,
        "model__processor_kwargs": small,
        "data__eval": tiny.write_rows(project.folder / "r.jsonl", rows),
    }
    assert_own_results(project.evaluate(**keys), name, conversations, **small)
