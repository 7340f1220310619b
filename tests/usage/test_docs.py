"""The code in the docs runs, and the docs keep up with the code."""

import re
import shutil

import faults
import plain
import pytest
import torch
import torch.nn.functional as F
from harness import ROOT, Job, Launch, run_script, write_blocks

from plainloop.config import Config


def test_every_example_on_the_extending_page_is_tested_here(tmp_path):
    names = ["weighted.py", "focal.py", "anchored.py", "slow_start.py", "extra_metrics.py"]
    names[4:4] = ["spikes.py", "noisy.py"]  # In test_edited_loop.py, with the two diffs.
    assert write_blocks("docs/extending.md", tmp_path) == names
    assert (ROOT / "docs/extending.md").read_text().count("```python") == len(names)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["weighted.Weighted", "focal.Focal", "anchored.Anchored", "slow_start.SlowStart"])
def test_the_tasks_on_the_extending_page(project, task):
    write_blocks("docs/extending.md", project.folder)
    project.train_rows = [row | {"weight": len(row["prompt"]) / 40} for row in project.train_rows]
    project.keys |= plain.CONSTANT | {"data__train": project.write("train", project.train_rows)}
    (model, tokenizer), (first, _) = plain.load(project.keys["model__name"]), plain.load(project.keys["model__name"])

    def per_token(row):
        logits, targets = plain.logits_and_targets(model, tokenizer, row)
        loss, now = F.cross_entropy(logits, targets, reduction="none"), torch.distributions.Categorical(logits=logits)
        then = torch.distributions.Categorical(logits=plain.logits_and_targets(first, tokenizer, row)[0].detach())
        return {
            "weighted.Weighted": loss * row["weight"],
            "focal.Focal": (1 - (-loss).exp()) ** 2 * loss - 0.01 * now.entropy(),
            "anchored.Anchored": loss + 0.5 * torch.distributions.kl_divergence(then, now),
        }.get(task, loss)

    optimizer = None
    if task == "slow_start.SlowStart":
        model.model.embed_tokens.requires_grad_(False)
        groups = [{"params": p, "lr": 0.0003 if "layers.0" in name else 0.003} for name, p in model.named_parameters()]
        optimizer = torch.optim.AdamW(groups, weight_decay=0)
    losses, norms = plain.train(project, model, lambda rows: torch.cat([*map(per_token, rows)]).mean(), 5, optimizer)
    lines = project.run(processes=2, task=task).lines("train")
    assert [line.get("objective", line["loss"]) for line in lines] == pytest.approx(losses, abs=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)


def test_the_metrics_on_the_extending_page(project):
    write_blocks("docs/extending.md", project.folder)
    names = [f"extra_metrics.{name}" for name in ("says_anything", "is_easy", "length_ratio", "confidence")]
    scores = project.evaluate(eval__metrics=names, eval__generate__max_new_tokens=6).scores()
    model, tokenizer = plain.load(project.keys["model__name"])
    texts = [plain.generate(model, tokenizer, row, 6) for row in project.eval_rows]
    logits, _ = plain.all_logits_and_targets(model, tokenizer, project.eval_rows)
    assert scores["says_anything"] == sum(bool(text.strip()) for text in texts) / len(texts)
    assert scores["is_easy"] == sum(plain.loss(model, tokenizer, [row]).item() < 1 for row in project.eval_rows) / 11
    assert scores["length_ratio"] == len("".join(texts)) / sum(len(row["completion"]) for row in project.eval_rows)
    assert scores["confidence"] == pytest.approx(logits.softmax(-1).amax(-1).mean().item(), abs=1e-5)


@pytest.mark.soak
def test_gather_alone_beside_a_projects_own_config_and_metrics(project):
    write_blocks("docs/own-loop.md", project.folder)
    shutil.copy(ROOT / "plainloop/gather.py", project.folder)
    output = Launch(["score.py", project.keys["model__name"], "eval.jsonl"], 2, folder=project.folder).wait()
    model, tokenizer = plain.load(project.keys["model__name"])
    rows = [torch.tensor(tokenizer(row["prompt"])["input_ids"]) for row in project.eval_rows]
    losses = torch.cat([F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in rows])
    [(targets, loss)] = re.findall(r"(\d+) targets, loss ([\d.]+)", output)
    assert (int(targets), float(loss)) == (len(losses), pytest.approx(losses.mean().item(), abs=1e-4))


def test_evaluate_inside_a_loop_of_ones_own(project):
    write_blocks("docs/own-loop.md", project.folder)
    command = ["own_loop.py", *(project.keys[key] for key in ("model__name", "data__train", "data__eval"))]
    job = Job(project.folder, 2, run_script, command, faults.insist_that_the_group_ends).wait()
    assert job.code == 0, job.output
    saved = plain.loss(*plain.load(project.folder / "runs/own-loop"), project.eval_rows).item()
    assert float(re.findall(r"11 rows, loss ([\d.]+)", job.output)[-1]) == pytest.approx(saved, abs=1e-4)


def test_every_key_is_in_the_configuration_page():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in Config().flat() if f"`{key}`" not in page] == []


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_and_anchor_resolves():
    pages, broken = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "samples/README.md"], []
    links = [(page, link) for page in pages for link in re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', prose(page))]
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links and not broken
