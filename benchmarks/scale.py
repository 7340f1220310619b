"""How time and memory grow with rows, targets and processes: python -m benchmarks.scale"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from benchmarks.measure import LAUNCH, ROOT, data_folder, run_for_result
from plainloop.storage.files import read_json_lines

sys.path.append(str(ROOT / "tests"))  # The tests' tiny models and simulated runs serve here too.
import simulated
import tiny


def measure(module: str, *arguments: str) -> dict[str, Any]:
    return run_for_result([sys.executable, "-m", f"benchmarks.{module}", *arguments])


def vocabulary(folder: Path) -> Iterator[str]:
    """A tiny Qwen3 with the real vocabulary, where the output head is nearly all the work."""
    tiny.save_model(folder / "model", "qwen3", vocab_size=151_936)
    model = f"--model.name={folder / 'model'}"
    for count in (1000, 10_000):
        file = tiny.write_rows(folder / "rows.jsonl", tiny.chat_rows(count))
        result = measure("ours", "eval", model, f"--data.eval={file}")
        yield f"evaluating {count} rows: {result['seconds']:.1f} s, peak {result['peak_mb']:.0f} MB"
    generator = random.Random(0)
    texts = [{"text": "".join(generator.choices("0123456789", k=250))} for _ in range(32)]  # A token for each digit.
    flags = [model, f"--data.train={tiny.write_rows(folder / 'rows.jsonl', texts)}", "--train.max_batch_tokens=8192"]
    for count in (2, 32):
        result = measure("ours", "train", *flags, f"--train.batch_size={count}", "--train.max_steps=1")
        yield f"a training micro-batch of {count * 250} targets: peak {result['peak_mb']:.0f} MB"


def rows(folder: Path) -> Iterator[str]:
    """Twenty training steps on a large file, with an empty token cache and then again."""
    tiny.save_model(folder / "model", "llama")
    generator = random.Random(0)
    for count in (100_000, 1_000_000):
        file = tiny.write_rows(folder / "rows.jsonl", ({"text": tiny.sentence(generator)} for _ in range(count)))
        flags = [f"--model.name={folder / 'model'}", f"--data.train={file}", "--train.max_steps=20", "--report=false"]
        for start in ("first", "second"):
            result = measure("command", "train", *flags, f"--output_dir={folder / f'{start}-{count}'}")
            yield f"{count} rows, {start} start: {result['seconds']:.1f} s, {result['private_mb']:.0f} MB private"


def tokenizing(folder: Path) -> Iterator[str]:
    """--check with an empty cache, beside datasets.map, which encodes the prompt too, as TRL does to find targets."""
    tiny.save_model(model := folder / "model", "llama")
    for count in (100_000, 1_000_000):
        file = tiny.write_rows(folder / "rows.jsonl", tiny.chat_rows(count))
        ours = measure("command", "train", "--check", f"--model.name={model}", f"--data.train={file}")
        yield f"{count} chat rows: {ours['seconds']:.1f} s, {ours['private_mb']:.0f} MB private"
        if count == 100_000:
            yield f"the same with datasets.map: {_with_datasets(file):.1f} s"


def _with_datasets(file: str) -> float:
    tokenizer, started = tiny.make_tokenizer(), time.perf_counter()

    def encode(rows: dict[str, list[str]]) -> dict[str, Any]:
        asked = [[{"role": "user", "content": text}] for text in rows["prompt"]]
        whole = [
            [*a, {"role": "assistant", "content": text}] for a, text in zip(asked, rows["completion"], strict=True)
        ]
        prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        return {"input_ids": tokenizer.apply_chat_template(whole)["input_ids"], "start": list(map(len, prompts))}

    rows = datasets.load_dataset("json", data_files=file, cache_dir=os.environ["HF_DATASETS_CACHE"])
    rows.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)))
    return time.perf_counter() - started


def check(folder: Path) -> Iterator[str]:
    """--check with an empty token cache."""
    for copies in (1, 10):
        flags = ["--check", "--model.max_length=512", "--data.too_long=drop", f"--output_dir={folder / 'run'}"]
        for split in ("train", "eval"):
            (file := folder / f"{split}.jsonl").write_bytes((data_folder() / file.name).read_bytes() * copies)
            flags.append(f"--data.{split}={file}")
        yield f"--check on {copies} x the rows: {measure('command', 'train', *flags)['seconds']:.1f} s"


def report(folder: Path) -> Iterator[str]:
    """A simulated run with 8 groups, the loss and token accuracy."""
    generator = random.Random(0)
    data = [{"prompt": tiny.sentence(generator, 40), "kind": f"kind {n % 8}"} for n in range(100_000)]

    def results(step: int) -> Iterator[dict[str, Any]]:
        for _ in data:
            hits = {"token_accuracy": generator.randint(0, 20)}
            yield {"loss": generator.uniform(20, 60) - step, "tokens": 20, "values": hits}

    run = simulated.write_run(folder / "run", data, {step: results(step) for step in range(20)}, ["token_accuracy"])
    result, size = measure("command", "report", str(run)), (run / "report.html").stat().st_size / 2**20
    yield f"100000 rows, 20 evaluations: {result['seconds']:.1f} s, peak {result['peak_mb']:.0f} MB, page {size:.2f} MB"


def processes(folder: Path) -> Iterator[str]:
    """The real model on 100 rows, with one thread for each process."""
    file = tiny.write_rows(folder / "rows.jsonl", islice(read_json_lines(data_folder() / "eval.jsonl"), 100))
    flags = [f"--data.eval={file}", "--model.max_length=512", "--data.too_long=drop", "--threads=1", "--report=false"]
    for count in (1, 2):
        result = run_for_result(
            [*launch(count), "-m", "benchmarks.command", "train", *flags, f"--output_dir={folder}/{count}"]
        )
        [line] = read_json_lines(folder / str(count) / "metrics.jsonl")
        yield (
            f"{count} processes: {line['seconds']:.1f} s, gathering {result['gather_seconds'] * 1000:.1f} ms, "
            f"{result['gather_bytes'] / line['examples']:.0f} bytes a row, loss {line['loss']:.7f}, "
            f"token accuracy {line['token_accuracy'] * line['tokens']:.0f}/{line['tokens']}"
        )


def precision(folder: Path) -> Iterator[str]:
    """How far the real model's scores and texts move with the split: in one large batch, and each row alone."""
    file = tiny.write_rows(folder / "rows.jsonl", islice(read_json_lines(data_folder() / "eval.jsonl"), 50))
    flags = [f"--data.eval={file}", "--model.max_length=512", "--data.too_long=drop", "--report=false"]
    flags += ["--eval.generate.always=true", "--eval.generate.max_new_tokens=32"]
    for kind in ("fp32", "bf16"):
        runs = [folder / f"{kind}-{budget}" for budget in (1, 65536)]
        for run, budget in zip(runs, (1, 65536), strict=True):
            split = [f"--precision={kind}", f"--eval.max_batch_tokens={budget}", f"--output_dir={run}"]
            measure("command", "train", *flags, *split)
        one, other = (next(read_json_lines(run / "metrics.jsonl")) for run in runs)
        rows = list(zip(*(read_json_lines(run / "predictions/eval/step-000000.jsonl") for run in runs), strict=True))
        yield (
            f"{kind}: the loss moves by {abs(one['loss'] - other['loss']):.1e}, a row's by up to "
            f"{max(abs(a['loss'] - b['loss']) / a['tokens'] for a, b in rows):.1e}, token accuracy by "
            f"{abs(one['token_accuracy'] - other['token_accuracy']):.1e}; "
            f"{sum(a['prediction'] != b['prediction'] for a, b in rows)} of {len(rows)} texts differ"
        )


def sharding(folder: Path) -> Iterator[str]:
    """The first process's peak over a whole run of the real model: loading, evaluating, two steps and saving."""
    file = tiny.write_rows(folder / "rows.jsonl", islice(read_json_lines(ROOT / "samples/tickets/train.jsonl"), 4))
    flags = [f"--data.train={file}", f"--data.eval={file}", "--train.max_steps=2", "--train.max_batch_tokens=1"]
    flags += ["--eval.on_start=false", "--report=false", f"--output_dir={folder / 'run'}", "--overwrite"]
    for count, shard in ((1, False), (2, False), (1, True), (2, True), (4, True)):
        result = run_for_result([*launch(count), "-m", "benchmarks.command", "train", *flags, f"--train.shard={shard}"])
        *_, last = read_json_lines(folder / "run/metrics.jsonl")
        yield f"{count} processes, shard {shard}: {result['private_mb']:.0f} MB private, loss {last['loss']:.6f}"


def layers(folder: Path) -> Iterator[str]:
    """The first process's peak while it loads, scores and generates, for a model that dwarfs its activations."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "head_dim": 64}
    tiny.save_model(folder / "large", "llama", **sizes, num_hidden_layers=24, initializer_range=0.02)
    tiny.save_model(folder / "tiny", "llama")
    flags = [f"--data.eval={tiny.write_rows(folder / 'rows.jsonl', tiny.chat_rows(24))}", "--report=false"]
    flags += ["--eval.generate={always: true, max_new_tokens: 8}", f"--output_dir={folder / 'run'}", "--overwrite"]
    runs = [("tiny", 2, True), ("large", 2, False), *(("large", count, True) for count in (1, 2, 4))]
    for model, count, shard in runs:
        own = [f"--model.name={folder / model}", f"--eval.shard={shard}"]
        result = run_for_result([*launch(count), "-m", "benchmarks.command", "train", *flags, *own])
        [line] = read_json_lines(folder / "run/metrics.jsonl")
        figures = f"{result['private_mb']:.0f} MB private, {line['seconds']:.1f} s, loss {line['loss']:.6f}"
        yield f"{model}, {count} processes, eval.shard {shard}: {figures}"


def launch(processes: int) -> list[str]:
    several = ["--multi_gpu", "--main_process_port=0"] if processes > 1 else []
    return [*LAUNCH, f"--num_processes={processes}", *several]


def starts(folder: Path) -> Iterator[str]:
    """A training step of a tiny Llama on rows of one length, behind one prompt and behind a prompt each."""
    tiny.save_model(folder / "model", "llama", max_position_embeddings=32_768)
    generator = random.Random(0)

    def digits(count: int) -> str:  # A token for each.
        return "".join(generator.choices("0123456789", k=count))

    for length in (1000, 4000, 16_000):
        for count, answer in ((2, 100), (2, length // 5), (2, length // 2), (16, 50)):
            cells = []
            for prompts in ([digits(length)] * count, [digits(length) for _ in range(count)]):
                file = tiny.write_rows(
                    folder / "rows.jsonl", ({"prompt": p, "completion": digits(answer)} for p in prompts)
                )
                flags = [f"--model.name={folder / 'model'}", f"--data.train={file}", "--model.max_length=32768"]
                if answer > 100:  # Else each row would run alone.
                    flags.append("--train.max_batch_tokens=65536")
                result = measure("ours", "train", *flags, f"--train.batch_size={count}", "--train.max_steps=1")
                cells.append(f"{result['seconds']:.2f} s, peak {result['peak_mb']:.0f} MB")
            yield f"{count} answers of {answer} tokens after {length}: shared {cells[0]}; unshared {cells[1]}"


def labelling(folder: Path) -> Iterator[str]:
    """predict.py with a tiny classifier."""
    tiny.save_model(folder / "encoder", "bert")
    train = [
        "--task=classification",
        f"--model.name={folder / 'encoder'}",
        "--data.columns={text: prompt, label: kind}",
    ]
    file = tiny.write_rows(folder / "rows.jsonl", tiny.chat_rows(10))
    measure("command", "train", *train, f"--data.train={file}", "--report=false", f"--output_dir={folder / 'run'}")
    for count in (10_000, 100_000):
        file = tiny.write_rows(folder / "rows.jsonl", tiny.chat_rows(count))
        result = measure("command", "predict", str(folder / "run/final"), file, str(folder / f"{count}.csv"))
        yield f"labelling {count} rows: {result['seconds']:.1f} s, peak {result['peak_mb']:.0f} MB"


def negatives(folder: Path) -> Iterator[str]:
    """One step of all-MiniLM-L6-v2 on pairs of 24 and 100 tokens."""
    generator = random.Random(0)
    rows = [
        {key: " ".join(generator.choices(tiny.WORDS, k=n)) for key, n in (("query", 22), ("positive", 98))}
        for _ in range(1280)
    ]
    flags = ["--task=recipes.embedding.Embedding", "--model.name=sentence-transformers/all-MiniLM-L6-v2"]
    flags += [f"--data.train={tiny.write_rows(folder / 'rows.jsonl', rows)}", "--train.max_steps=1"]
    for count in (128, 1280):
        result = measure("ours", "train", *flags, f"--train.batch_size={count}")
        yield f"a step of {count} pairs: {result['seconds']:.1f} s, peak {result['peak_mb']:.0f} MB"


def main() -> None:
    every = (vocabulary, rows, tokenizing, check, report, processes, precision, sharding, layers, starts)
    parts = {part.__name__: part for part in (*every, labelling, negatives)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HF_DATASETS_CACHE"] = str(Path(folder, "cache"))
            for line in parts[name](Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
