"""plainloop beside transformers' Trainer and TRL's SFTTrainer: python -m benchmarks.compare

The first round runs every setting. Later rounds repeat plainloop, Trainer's defaults and the fastest peer,
interleaved. Without --eval, --train and --speech, it uses the folder that PLAINLOOP_DATA names, or else samples/.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.measure import LAUNCH, ROOT, data_folder, run_for_result
from plainloop.config import RunConfig, Source
from plainloop.console import table
from plainloop.data.sources import open_source
from plainloop.hardware.cpu_matmul import use_fastest_cpu_matmul
from plainloop.storage.files import read_json_lines

OURS, COMPILED, DEFAULT = "plainloop", "plainloop, compiled", "{}"
SIZES = (8, 16, 32) if torch.cuda.is_available() else (1, 2, 4)
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TRL = {"peer": "TRL", "tuned": True}


def peer_settings(work: str, rows_a_step: int) -> list[str]:
    """The fields are those of peers.Setting. The first is Trainer's defaults."""
    settings: list[dict[str, Any]] = [{}]
    if work == "speech":
        settings += [{"batch": size, "sort": True} for size in (4, 8, 20, 40)]
    elif work.startswith("choices"):
        settings = [{"peer": "harness", "batch": size} for size in ((1, 4, 16) if work == "choices5" else (4, 16, 32))]
    elif work.startswith("system"):  # The rows are long and equally so: larger batches only cost memory.
        settings = [{"batch": size, "sort": True} for size in SIZES[:2]] + [TRL | {"batch": SIZES[0], "sort": True}]
    elif work == "dpo":
        settings += [
            TRL | {"batch": size, "sort": True, "precompute": ahead} for size in SIZES for ahead in (False, True)
        ]
    elif work == "embedding":
        limits = [{"batch": 2 * size} for size in (*SIZES, 4 * SIZES[2])]
        limits += [{"tokens": 512 * size} for size in (*SIZES, 2 * SIZES[2])]
        settings = [{"peer": "sentence-transformers", "sort": True} | limit for limit in limits]
        settings += [{"peer": "sentence-transformers", "batch": 32}]  # As it comes.
    elif work.startswith("label"):
        sizes = (8, 16, 32) if work == "label_chat" else (2, 4, 8, 16, 32)
        settings = [
            {"peer": "pipeline", "batch": size, "sort": sort}
            for size in sizes
            for sort in (True, False)[: 1 + (size == 8)]
        ]
    elif work in ("grpo", "episodes"):
        settings = [{"peer": "TRL"}] + [TRL | {"batch": size} for size in (*SIZES[1:], 2 * SIZES[2])]
    elif work == "generate":
        pairs = [(SIZES[2], 8), (SIZES[2], 16), (SIZES[2], 32)]
        settings += [{"batch": batch, "sort": True, "generate_batch": size} for batch, size in pairs]
    else:
        settings += [{"batch": size, "sort": True} for size in SIZES] + [{"batch": SIZES[2], "flat": True}]
        settings += [{"peer": "TRL"}, TRL | {"batch": SIZES[2], "flat": True}]
        settings += [TRL | {"batch": size, "sort": True} for size in SIZES[:2]]
    return [json.dumps(s) for s in settings if work not in ("train", "dpo") or rows_a_step % s.get("batch", 8) == 0]


def name(side: str, work: str = "") -> str:
    if side in (OURS, COMPILED):
        return side
    setting = json.loads(side)
    words = {"batch": "batch {}", "sort": "sorted", "flat": "padding-free", "generate_batch": "generating {} at once"}
    words |= {"our_matmul": "lent our matmul", "precompute": "reference precomputed", "cudnn": "cuDNN"}
    words |= {"tokens": "{} tokens"}
    parts = [words[key].format(value) for key, value in setting.items() if key in words and value]
    return ", ".join([setting.get("peer", "TRL" if work == "dpo" else "Trainer"), *(parts or ["defaults"])])


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    return (row.data for row in open_source(Source(str(file)), RunConfig(), ["prompt", "messages", "text"]))


def _write(file: Path, rows: Iterable[dict[str, Any]]) -> str:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def _behind_a_system_prompt(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Rows of under 400 characters, after 1,000 tokens of the training rows' answers."""
    tokenizer, answers = (
        AutoTokenizer.from_pretrained(options.model),
        [row["completion"] for row in _rows(options.train)],
    )
    system = tokenizer.decode(tokenizer(" ".join(answers), verbose=False)["input_ids"][:1000])
    short = (row for row in _rows(options.eval) if len(row["prompt"] + row["completion"]) < 400)
    return (row | {"system": system} for row in islice(short, options.rows_a_step))


def _step_size(work: str, options: argparse.Namespace) -> int:
    return options.pairs_a_step if work == "dpo" else options.rows_a_step


def _teach_calling(folder: Path) -> Path:
    flags = ["--config=configs/tools.yaml", "--data.eval={}", f"--output_dir={folder / 'tools'}"]
    subprocess.run([sys.executable, "train.py", *flags], cwd=ROOT, check=True, capture_output=True)
    return folder / "tools/final"


def work_flags(work: str, options: argparse.Namespace, folder: Path) -> list[str]:
    if work == "speech":
        flags = ["--task=speech", f"--model.name={options.speech_model}", f"--data.eval={options.speech.absolute()}"]
        return [*flags, "--eval.normalizer=whisper_english", "--eval.generate.max_new_tokens=128"]
    flags = [f"--model.name={options.model}", f"--model.max_length={options.max_length}", "--data.too_long=drop"]
    if work.startswith("choices"):
        rows = islice(read_json_lines(data_folder("arc", "quiz") / "eval.jsonl"), options.questions)
        source = {"path": _write(folder / "questions.jsonl", rows)}
        source |= {"map": "benchmarks.harness.with_five_examples"} if work == "choices5" else {}
        return [f"--model.name={options.model}", f"--data.eval={json.dumps({'eval': source})}"]
    if work.startswith("system"):
        file = _write(folder / "system.jsonl", _behind_a_system_prompt(options))
        steps = [f"--data.train={file}", f"--train.batch_size={options.rows_a_step}", "--train.max_steps=1"]
        return [f"--model.name={options.model}", *(steps if work == "system_train" else [f"--data.eval={file}"])]
    if work.startswith("label"):
        short = ({"text": row["prompt"]} for row in _rows(options.eval) if len(row["prompt"]) < 1200)
        file = _write(folder / "texts.jsonl", islice(short, options.prompts if work == "label_chat" else 500))
        if work == "label_chat":
            return [options.model, file, "--eval.generate.max_new_tokens=64"]
        return [CLASSIFIER, file]
    if work == "embedding":
        every = read_json_lines(data_folder("summaries", "tickets") / "train.jsonl")
        pairs = (
            {"query": r.get("target") or r["prompt"], "positive": r.get("source") or r["completion"]} for r in every
        )
        no_dropout = json.dumps({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})  # So losses compare.
        flags = ["--task=recipes.embedding.Embedding", f"--model.name={EMBEDDER}", f"--model.kwargs={no_dropout}"]
        return [
            *flags,
            f"--data.train={_write(folder / 'pairs.jsonl', pairs)}",
            "--train.batch_size=128",
            "--train.max_steps=1",
        ]
    if work == "episodes":
        steps = ["--train.batch_size=4", "--train.max_steps=1", "--data.eval={}"]
        own = {"reward": "benchmarks.rewards.by_lot", "samples": 8, "max_new_tokens": 40}
        model = f"--model.name={options.tools_model or _teach_calling(folder)}"
        return ["--config=configs/tools_grpo.yaml", model, f"--task_options={json.dumps(own)}", *steps]
    if work == "grpo":
        rows = islice(read_json_lines(data_folder("gsm8k", "sums") / "train.jsonl"), 4)
        file = _write(folder / "grpo.jsonl", ({"prompt": row.get("question") or row["prompt"]} for row in rows))
        own = {"reward": "benchmarks.rewards.by_chance", "max_new_tokens": 64}
        flags += ["--task=recipes.grpo.GRPO", f"--task_options={json.dumps(own)}"]
        return [*flags, f"--data.train={file}", "--train.batch_size=4", "--train.max_steps=1"]
    if work in ("train", "dpo"):
        file = (options.pairs if work == "dpo" else options.train).absolute()
        flags += [f"--data.train={file}", f"--train.batch_size={_step_size(work, options)}"]
        flags += ["--task=recipes.dpo.Preference", "--train.lr=2e-6"] if work == "dpo" else []
        return [*flags, f"--train.max_steps={options.steps}"]
    count = options.rows if work == "eval" else options.prompts
    file = _write(folder / f"{work}.jsonl", islice(_rows(options.eval), count))
    generation = ["--eval.generate.always=true", "--eval.generate.max_new_tokens=96"]
    return [*flags, f"--data.eval={file}", *(generation if work == "generate" else [])]


def check_same_work(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Refuses a result with other targets or losses. A few texts may differ, as a near tie can turn."""
    tolerance = 2e-2 if torch.cuda.is_available() else 1e-3
    close = all(abs(a - b) < tolerance for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    if not close or ours.get("targets") != theirs.get("targets"):
        raise RuntimeError(f"The sides did different work:\n{ours}\n{theirs}")
    if "sampled" in ours:
        if abs(theirs["sampled"] / ours["sampled"] - 1) > 0.15:
            raise RuntimeError(f"The sides sampled {ours['sampled']} and {theirs['sampled']} tokens.")
        return f"{theirs['sampled']} tokens"
    same = [a.strip() == b.strip() for a, b in zip(ours.get("texts", []), theirs.get("texts", []), strict=True)]
    if sum(same) < len(same) / 2 and not torch.cuda.is_available():
        raise RuntimeError(f"Only {sum(same)} of the sides' {len(same)} texts are the same.")
    return f"loss, {sum(same)}/{len(same)} texts" if same else "loss"


def compare(work: str, flags: list[str], sides: list[str], repeats: int, lends_matmul: bool = True) -> str:
    results: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def typical(side: str, key: str = "seconds") -> float:
        return median(result[key] for result in results[side])

    for _ in range(repeats):
        for side in sides:
            ours = [*LAUNCH, "--num_processes=1", "-m", "benchmarks.ours", work]
            command = [sys.executable, "-m", "benchmarks.peers", work, side]
            if side in (OURS, COMPILED):
                command = [*ours, f"--train.compile={'true' if side == COMPILED else 'auto'}"]
            if work.startswith("label"):
                command = [sys.executable, "-m", "benchmarks.labelling", side]
            results[side].append(result := run_for_result([*command, *flags]))
            result["same"] = check_same_work(results[OURS][0], result)
            print(
                f"{work}: {name(side, work)}: {result['seconds']:.1f} s, {result['extra_mb']:.0f} MB", file=sys.stderr
            )
        always = [side for side in (OURS, COMPILED, DEFAULT) if side in results]
        best = min((side for side in results if side not in always and "our_matmul" not in side), key=typical)
        sides = [*always, best]
        if lends_matmul and not torch.cuda.is_available() and not work.startswith("label") and use_fastest_cpu_matmul():
            sides.append(json.dumps(json.loads(best) | {"our_matmul": True}))

    rows: list[list[Any]] = [[work, "runs", "median s", "best s", "worst s", "x ours", "x our products"]]
    rows[0] += ["extra MB", "peak MB", "threads", "same"]
    for side, own in results.items():
        times = [f"{pick(result['seconds'] for result in own):.1f}" for pick in (median, min, max)]
        memory = [round(max(result[key] for result in own)) for key in ("extra_mb", "peak_mb")]
        ratio = f"{typical(side) / typical(OURS):.2f}"
        counted = [result[0].get("operations") for result in (own, results[OURS])]
        products = f"{counted[0] / counted[1]:.2f}" if all(counted) and work in ("eval", "train") else "-"  # type: ignore[operator]
        rows.append([name(side, work), len(own), *times, ratio, products, *memory, own[0]["threads"], own[0]["same"]])
    rate = max(result["matmul_rate"] for result in results[OURS])
    share = results[OURS][0]["operations"] / typical(OURS) / rate
    notes = [f"plainloop's linear layers run at {share:.0%} of the matrix-multiply rate, {rate / 1e9:.0f} GFLOP/s."]
    notes = [] if work == "dpo" or not share else notes  # The reference's share is not counted.
    if work == "generate" and DEFAULT in results:
        ratio = f"{typical(DEFAULT, 'generate_seconds') / typical(OURS):.2f}"
        notes.append(f"model.generate alone, in batches of 8, takes {ratio} times our loss and generation together.")
    return "\n".join([table(rows), *notes])


def main() -> None:
    text, speech = data_folder(), data_folder("speech", "speech")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    works = ["eval", "train", "generate", "speech", "dpo", "grpo", "choices", "choices5", "system_eval", "system_train"]
    works += ["episodes", "embedding", "label_classes", "label_chat"]
    parser.add_argument("--works", nargs="+", choices=works, default=works, help="What to measure.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A causal language model.")
    parser.add_argument("--speech_model", default="openai/whisper-tiny", help="A Whisper model.")
    parser.add_argument("--tools_model", type=Path, help="From configs/tools.yaml. Else that is run first.")
    parser.add_argument("--eval", type=Path, default=text / "eval.jsonl", help="Rows to evaluate and generate for.")
    parser.add_argument("--train", type=Path, default=text / "train.jsonl", help="Rows to train on.")
    parser.add_argument("--speech", type=Path, default=speech / "eval.jsonl", help="Clips to transcribe.")
    parser.add_argument("--pairs", type=Path, default=data_folder("pairs", "pairs") / "train.jsonl", help="For DPO.")
    parser.add_argument("--max_length", type=int, default=512, help="Longer rows are dropped.")
    parser.add_argument("--rows", type=int, default=100, help="Rows to evaluate.")
    parser.add_argument("--prompts", type=int, default=32, help="Rows to generate for.")
    parser.add_argument("--questions", type=int, default=60, help="Questions with choices.")
    parser.add_argument("--steps", type=int, default=2, help="Training steps.")
    parser.add_argument("--rows_a_step", type=int, default=16, help="A multiple of 8.")
    parser.add_argument("--pairs_a_step", type=int, default=8, help="For DPO. A multiple of 8.")
    parser.add_argument("--repeats", type=int, default=1, help="Rounds. More of them show the noise.")
    parser.add_argument("--like_for_like", action="store_true", help="With torch's own matrix products on both sides.")
    parser.add_argument("--compiled", action="store_true", help="Also with train.compile. Compiling is not timed.")
    parser.add_argument("--peers", default="", help="Only the settings whose name matches this regular expression.")
    options = parser.parse_args()
    if options.rows_a_step % 8 or options.pairs_a_step % 8:
        parser.error("--rows_a_step and --pairs_a_step must be multiples of 8, Trainer's default batch.")
    has_answers = all({"prompt", "completion"} <= next(_rows(file)).keys() for file in (options.train, options.eval))
    if not has_answers and any(work.startswith("system") for work in options.works):
        parser.error("system_eval and system_train need `prompt` and `completion` columns. Choose others with --works.")
    with tempfile.TemporaryDirectory() as folder:
        for work in options.works:
            settings = peer_settings(work, _step_size(work, options))
            sides = [OURS, *(side for side in settings if re.search(options.peers, name(side, work)))]
            if options.compiled and not work.startswith("label"):
                sides.insert(1, COMPILED)
            flags = work_flags(work, options, Path(folder)) + ["--fast_cpu_matmul=false"] * options.like_for_like
            print(compare(work, flags, sides, options.repeats, not options.like_for_like), "\n", flush=True)


if __name__ == "__main__":
    main()
