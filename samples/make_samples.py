"""Write the sample data again: python samples/make_samples.py (needs espeak-ng on the PATH)."""

import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import soundfile
import soxr
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import ByteLevelBPETokenizer

HERE = Path(__file__).parent
# The last wording of each team is used for evaluation only.
WORDINGS = {
    "billing": [
        "I was charged twice for the {item} in order {order}.",
        "The invoice for order {order} shows the wrong price for my {item}.",
        "Why did my card pay extra for the {item}? It is order {order}.",
        "Order {order}: the discount on the {item} is missing from my bill.",
        "You charged my card too much for the {item}, order {order}.",
    ],
    "shipping": [
        "My {item} from order {order} has not arrived in {city}.",
        "Where is the parcel with my {item}? The order is {order}.",
        "Tracking for order {order} says that the {item} is stuck in {city}.",
        "Please deliver the {item} in order {order} to {city} instead.",
        "The parcel for order {order} is late and my {item} has not reached {city}.",
    ],
    "repairs": [
        "The {item} from order {order} stopped working after a day.",
        "My {item} is broken and makes an odd noise. Order {order}.",
        "Can you fix the cracked {item} that came in order {order}?",
        "Order {order}: the {item} will not switch on any more.",
        "The {item} in order {order} is cracked and has stopped working.",
    ],
}
REVIEWS = ["The {} is {}.", "I find my new {} {}.", "After a week with this {}, I call it {}.", "What a {}: simply {}."]
VERDICTS = ["terrible", "poor", "average", "good", "excellent"]
ITEMS = ["kettle", "lamp", "toaster", "blender", "radio", "heater", "camera", "printer", "fan", "speaker"]
CITIES = ["Oslo", "Lisbon", "Nairobi", "Osaka", "Lima", "Cape Town", "New Delhi", "Quito"]


def write(name: str, rows: list[dict[str, Any]]) -> None:
    (HERE / name).parent.mkdir(exist_ok=True)
    (HERE / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def tickets(split: str, count: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Support messages with the line that routes them, and the same messages as tagged words."""
    pick, rows, tagged = random.Random(split), [], []
    for number in range(count):
        team = list(WORDINGS)[number % 3]
        wording = pick.choice(WORDINGS[team][:-1] if split == "train" else WORDINGS[team][-1:])
        slots = {"item": pick.choice(ITEMS), "order": str(pick.randrange(100, 1000)), "city": pick.choice(CITIES)}
        answer = f"{team} | {slots['item']} | #{slots['order']}"
        rows.append({"prompt": wording.format(**slots), "completion": answer, "team": team})
        words, tags = [], []
        for word in (word.strip(".,?:") for word in wording.split()):
            parts = word.format(**slots).split()
            words += parts
            tags += [f"{'I' if n else 'B'}-{word[1:-1].upper()}" if "{" in word else "O" for n in range(len(parts))]
        tagged.append({"tokens": words, "tags": tags})
    return rows, tagged


def for_recipes(split: str, rows: list[dict[str, Any]]) -> None:
    """The tickets with weights, and with a wrong route as the rejected answer; and reviews with a number of stars."""
    pick, pairs, reviews = random.Random(split), [], []
    for row in rows[:48]:
        wrong = row["completion"].replace(row["team"], pick.choice([team for team in WORDINGS if team != row["team"]]))
        pairs.append({"prompt": row["prompt"], "chosen": row["completion"], "rejected": wrong, "team": row["team"]})
    for number in range(len(rows)):
        wording = pick.choice(REVIEWS[:-1] if split == "train" else REVIEWS[-1:])
        reviews.append({"text": wording.format(pick.choice(ITEMS), VERDICTS[number % 5]), "score": number % 5 + 1})
    write(f"pairs/{split}.jsonl", pairs)
    write(f"reviews/{split}.jsonl", reviews)
    if split == "train":
        write("tickets/weighted.jsonl", [row | {"weight": 3 if row["team"] == "repairs" else 1} for row in rows[:96]])


def speak(text: str, voice: str) -> dict[str, str]:
    name = f"audio/{voice}-{text.replace(' ', '-')}.flac"
    (HERE / "speech/audio").mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", voice, "-s", "160", "-w", file.name, text], check=True)
        samples, rate = soundfile.read(file.name)
    soundfile.write(HERE / "speech" / name, soxr.resample(samples, rate, 8000) * 0.9, 8000)
    return {"audio": name, "text": text, "voice": voice}


def tiny_audio_chat(folder: Path, tokenizer: Any, seconds: int) -> None:
    """A Qwen2-Audio with random weights, small enough for any machine."""
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    sizes: Any = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    text = transformers.Qwen2Config(vocab_size=len(tokenizer), num_key_value_heads=2, **sizes)
    tower: Any = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    audio = transformers.Qwen2AudioEncoderConfig(num_mel_bins=80, max_source_positions=50 * seconds, **tower)
    audio_id = tokenizer.convert_tokens_to_ids("<|AUDIO|>")
    config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=audio_id)
    torch.manual_seed(0)
    transformers.Qwen2AudioForConditionalGeneration(config).save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    transformers.Qwen2AudioProcessor(extractor, tokenizer).save_pretrained(folder)


def shapes(split: str, count: int) -> None:
    generator, rows = random.Random(split), []
    (HERE / "shapes").mkdir(exist_ok=True)
    for number in range(count):
        shape, colour = ("circle", "square", "triangle")[number % 3], generator.choice(["red", "green", "blue"])
        place = generator.randint(50, 78), generator.randint(50, 78), generator.randint(25, 45)
        pen = ImageDraw.Draw(picture := Image.new("RGB", (128, 128), "white"))
        if shape == "circle":
            pen.circle(place[:2], place[2], colour)
        else:
            pen.regular_polygon(place, 4 if shape == "square" else 3, fill=colour)
        picture.save(HERE / "shapes" / (name := f"{split}-{number}.png"), optimize=True)
        rows.append({"image": name, "prompt": "What is this?", "completion": f"{colour} {shape}"})
    write(f"shapes/{split}.jsonl", rows)


def inbox(split: str, rows: list[dict[str, Any]]) -> None:
    """Three messages, and a question on an order. One question in four names an order that is not there."""
    pick, questions = random.Random(split), []
    for number in range(len(rows) // 2):
        some = pick.sample(rows, 4)
        _, item, order = some[number % 4]["completion"].replace("#", "").split(" | ")
        context = " ".join(row["prompt"] for row in some[:3])
        message = some[number % 4]["prompt"]
        starts = [context.index(message) + message.index(item)] if number % 4 < 3 else []
        answers = {"text": [item] * len(starts), "answer_start": starts}
        asked = {"question": f"What was bought in order {order}?", "context": context, "answers": answers}
        questions.append(asked | {"answerable": "yes" if starts else "no"})
    write(f"inbox/{split}.jsonl", questions)


def sums() -> None:
    """No pair of numbers is on both sides."""
    pairs = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100)], 340)
    rows = [
        {"prompt": f"What is {a} + {b}?", "completion": str(a + b), "carries": "yes" if a % 10 + b % 10 > 9 else "no"}
        for a, b in pairs
    ]
    write("sums/train.jsonl", rows[:240])
    write("sums/eval.jsonl", rows[240:])


def products() -> None:
    """The worked chats have one wording. The questions have four, and one of those holds a number that is no factor."""
    wordings = {
        "times": "What is {a} times {b}?",
        "sign": "Work out {a} * {b}.",
        "boxes": "We have {a} boxes of {b} pens. How many pens is that?",
        "order": "Order {other} is for {a} lamps at {b} cents each. What is the total?",
    }
    generator = random.Random(0)
    chats, questions = [], []
    for number in range(348):
        a, b, other = (generator.randint(102, 989) for _ in range(3))
        wording = "times" if number < 48 else list(wordings)[number % 4]
        prompt = wordings[wording].format(a=a, b=b, other=other)
        if number >= 48:
            questions.append({"prompt": prompt, "completion": str(a * b), "wording": wording})
            continue
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "multiply", "content": str(a * b)})
        messages.append({"role": "assistant", "content": str(a * b)})
        chats.append({"messages": messages})
    write("tools/chats.jsonl", chats)
    write("tools/train.jsonl", questions[:240])
    write("tools/eval.jsonl", questions[240:])


def after_examples(row: dict[str, Any]) -> dict[str, Any]:
    """Earlier turns show the form of an answer, so a model gives short ones from the start."""
    shown = {"Refund my mug.": "mug", "The sofa has not come yet.": "sofa"}
    turns = [turn for pair in shown.items() for turn in zip(("user", "assistant"), pair, strict=True)]
    turns = [("system", "Name the product."), *turns, ("user", row["prompt"])]
    prompt = [{"role": role, "content": text} for role, text in turns]
    return {"prompt": prompt, "completion": row["completion"].split(" | ")[1], "team": row["team"]}


def main() -> None:
    sums()
    products()
    shapes("train", 24)
    shapes("eval", 12)
    texts = []
    for split, count, items in (("train", 192, ITEMS[:6]), ("eval", 60, ITEMS[6:9])):
        rows, tagged = tickets(split, count)
        write(f"tickets/{split}.jsonl", rows)
        write(f"tagged/{split}.jsonl", tagged)
        for_recipes(split, rows)
        inbox(split, rows)
        write(f"products/{split}.jsonl", [after_examples(row) for row in rows])
        teams = sorted(WORDINGS)
        quiz = [
            {"prompt": f"Ticket: {r['prompt']}\nTeam:", "choices": teams, "label": teams.index(r["team"])} for r in rows
        ]
        write(f"quiz/{split}.jsonl", quiz[: 8 if split == "train" else None])
        spoken = [speak(f"my {item} is broken", voice) for item in items for voice in ("en-us", "en-gb")]
        write(f"speech/{split}.jsonl", spoken)
        heard = [{"audio": f"../speech/{r['audio']}", "prompt": "Transcribe.", "completion": r["text"]} for r in spoken]
        write(f"mixed/{split}.jsonl", heard + rows[: len(heard)])
        texts += [f"system user assistant {row['prompt']} {row['completion']}" for row in rows + heard]
    vocabulary = ByteLevelBPETokenizer()
    vocabulary.train_from_iterator(texts, 450, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary._tokenizer, eos_token="<|im_end|>")
    tiny_audio_chat(HERE / "tiny-audio-chat", tokenizer, seconds=4)


if __name__ == "__main__":
    main()
