"""The code in the docs runs, and the docs keep up with the code."""

import re

import faults
import plain
import pytest
import torch
from harness import ROOT, Launch
from scipy import stats
from transformers import AutoModelForSequenceClassification

from config import Config


def write_blocks(page, folder):
    """Save each code block whose first line is a comment with a file name."""
    for code, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        (folder / name).write_text(code)


def test_the_metrics_on_the_extending_page(project):
    write_blocks("extending.md", project.folder)
    names = [f"extra_metrics.{name}" for name in ("says_anything", "length_ratio", "entropy")]
    run = project.evaluate(
        processes=2, before=faults.in_folder(project.folder), eval__metrics=names, eval__generate__max_new_tokens=6
    )
    model, tokenizer = plain.load(project.keys["model__name"])
    texts = [plain.generate(model, tokenizer, row, 6) for row in project.eval_rows]
    logits, _ = plain.all_logits_and_targets(model, tokenizer, project.eval_rows)
    expected = {
        "says_anything": sum(bool(text.strip()) for text in texts) / len(texts),
        "length_ratio": len("".join(texts)) / len("".join(row["completion"] for row in project.eval_rows)),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean().item(),
    }
    assert {key: run.scores()[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_the_task_and_the_whole_set_metric_on_the_extending_page(project, model_folder):
    write_blocks("extending.md", project.folder)
    for name, rows in (("train", project.train_rows), ("eval", project.eval_rows)):
        project.write(name, scored := [{"text": row["prompt"], "score": len(row["prompt"]) / 50} for row in rows])
    project.keys |= {"config": "regression.yaml", "model__name": model_folder("bert"), "report": True}
    run = project.run(processes=2, before=faults.in_folder(project.folder))
    model, tokenizer = plain.load(run.path / "final", AutoModelForSequenceClassification)
    predicted = torch.tensor([model(**tokenizer(row["text"], return_tensors="pt")).logits.item() for row in scored])
    wanted = torch.tensor([row["score"] for row in scored])
    assert run.scores()["loss"] == pytest.approx(((predicted - wanted) ** 2).mean().item(), abs=1e-5)
    assert run.scores()["spearman"] == pytest.approx(stats.spearmanr(predicted, wanted).statistic)
    assert "spearman" in (run.path / "report.html").read_text()


def test_evaluate_inside_someone_elses_loop(project):
    write_blocks("own-loop.md", project.folder)
    arguments = [project.keys[key] for key in ("model__name", "data__train", "data__eval")]
    output = Launch(["own_loop.py", *arguments], 2, folder=project.folder, PYTHONPATH=str(ROOT)).wait()
    printed = re.findall(r"(\d+) rows, loss ([\d.]+)", output)
    assert len(printed) == 2 and {rows for rows, _ in printed} == {"11"}
    for (_, loss), folder in ((printed[0], arguments[0]), (printed[-1], project.folder / "runs/own-loop")):
        assert float(loss) == pytest.approx(plain.loss(*plain.load(folder), project.eval_rows).item(), abs=1e-4)


def test_every_key_is_in_the_configuration_page():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in Config().flat() if f"`{key}`" not in page] == []


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
