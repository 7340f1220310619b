"""Rewrite, in place, the imports of Python files and notebooks that were written before the package `plainloop`."""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

MOVES = {
    "config": "plainloop.config",
    "limits": "plainloop.config",
    "arguments": "plainloop.arguments",
    "errors": "plainloop.errors",
    "console": "plainloop.console",
    "gather": "plainloop.gather",
    "tasks": "plainloop.tasks",
    "tasks.base": "plainloop.tasks.base",
    "tasks.causal_lm": "plainloop.tasks.causal_lm",
    "tasks.classification": "plainloop.tasks.classification",
    "tasks.multimodal": "plainloop.tasks.multimodal",
    "tasks.plain": "plainloop.tasks.plain",
    "tasks.seq2seq": "plainloop.tasks.seq2seq",
    "tasks.speech": "plainloop.tasks.speech",
    "tasks.token_classification": "plainloop.tasks.token_classification",
    "loading.columns": "plainloop.data.fields",
    "loading.conversations": "plainloop.data.conversations",
    "loading.examples": "plainloop.batch",
    "loading.media": "plainloop.data.media",
    "loading.pairs": "plainloop.data.pairs",
    "loading.pictures": "plainloop.data.pictures",
    "loading.sets": "plainloop.data.sets",
    "loading.sources": "plainloop.data.sources",
    "loading.spans": "plainloop.data.spans",
    "metrics.base": "plainloop.evaluation.metric",
    "modeling.packing": "plainloop.runners.packing",
    "modeling.pretrained": "plainloop.models.load",
    "modeling.sentences": "plainloop.models.sentences",
    "modeling.transfers": "plainloop.tensors",
    "runners.classifier": "plainloop.runners.classifier",
    "runners.masked": "plainloop.runners.masked",
    "running.sampling": "plainloop.training.rollouts",
}
OLD_FOLDERS = ("loading", "modeling", "running", "runners", "saving", "reporting", "predicting", "fitting", "tasks")
# At the start of a line, or of a line in a notebook's JSON.
_IMPORT = re.compile(
    r"""(?P<indent>(?:^\xef\xbb\xbf|^[ \t]*"?|\\n|"source": \[?")[ \t]*)"""
    r"(?:from[ \t]+(?P<source>[\w.]+)(?=[ \t]+import\b)|import[ \t]+(?P<modules>[\w. \t,]*\w))",
    re.MULTILINE,
)


def is_the_users_own(module: str, file: Path) -> bool:
    """Whether a module of that name lies beside the file, or in the working directory."""
    paths = [folder.joinpath(*module.split(".")) for folder in (file.parent, Path.cwd())]
    return any(path.with_suffix(".py").is_file() or (path / "__init__.py").is_file() for path in paths)


def rewrite(file: Path, left: list[str], found: re.Match[str]) -> str:
    """One import. The old modules that cannot be rewritten are added to `left`."""

    def new_name(module: str) -> str | None:
        if is_the_users_own(module, file):
            return None
        if module not in MOVES and module.partition(".")[0] in OLD_FOLDERS:
            left.append(module)
        return MOVES.get(module)

    if found["source"]:
        new = new_name(found["source"])
        return f"{found['indent']}from {new}" if new else found[0]
    parts = []
    for part in found["modules"].split(","):
        module, *alias = part.split() or [""]
        new = new_name(module)
        if new and not alias and "." in module:  # The code spells out the old path wherever it uses it.
            left.append(module)
        elif new:
            part = part.replace(module, new if alias else f"{new} as {module}", 1)
        parts.append(part)
    return found[0].removesuffix(found["modules"]) + ",".join(parts)


def upgrade(file: Path) -> bool:
    """Returns whether every old import was rewritten. All other bytes stay as they are."""
    before, left = file.read_bytes().decode("latin-1"), list[str]()
    after = _IMPORT.sub(partial(rewrite, file, left), before)
    if after != before:
        file.write_bytes(after.encode("latin-1"))
    print(f"{file}: {'unchanged' if after == before else 'rewritten'}.")
    for module in left:
        print(f"{file}: change the import of {module} by hand. See CHANGELOG.md.", file=sys.stderr)
    return not left


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m plainloop.upgrade", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help=".py or .ipynb files")
    try:
        results = [upgrade(file) for file in parser.parse_args(arguments).files]
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
