"""Check every family, and write the table in docs/families.md: python tests/sweep.py [KIND or FAMILY ...]

With `readers`, it checks only that transformers 4.57 reads each saved model as 5 does.
"""

import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

sys.path.append(str(ROOT := Path(__file__).parent.parent))

import families
import families_with_lora
import gpus
import programs
import pytest
import torch
import transformers

from plainloop.errors import UserError, brief

TITLES = {"causal": "causal_lm", "tower": "causal_lm, with a tower", "lora": "causal_lm, with LoRA in bf16"}
TITLES |= {"seq2seq": "seq2seq", "classes": "classification", "tags": "token_classification"}
TITLES |= {"readers": "saved, and read by transformers 4.57"}
# transformers 4.57 takes every setting of these from the files, and still computes something else.
OTHER_CODE = "apertus aya_vision bigbird_pegasus doge fsmt modernbert-decoder nllb-moe recurrent_gemma t5gemma"
UNLIKE = dict.fromkeys(OTHER_CODE.split(), "other logits there, from the same settings")
UNLIKE |= dict.fromkeys(["dbrx", "fuyu", "zamba", "zamba2"], "an error there")
UNLIKE |= {"qwen3_vl_moe": "an error there"}  # transformers 5 writes its experts transposed.


def outcome(case, check=families.check):
    try:
        return *case, check(*case), ""
    except families.NotBuilt as error:
        return *case, "untested", brief(error, 200)
    except UserError as error:
        return *case, "refused", brief(error, 200)
    except (Exception, pytest.fail.Exception) as error:
        return *case, "FAILED", f"{brief(error, 200)}\n{''.join(traceback.format_tb(error.__traceback__)[-2:])}"


def outcome_with_lora(plain):
    """LoRA and bf16 are no reason for a slower path, nor for a refusal."""
    *case, expected = plain
    _, family, path, cause = outcome(case, families_with_lora.check)
    expected = expected.removesuffix(", loss only")
    if path in (expected, expected + families_with_lora.NOT_READ_BACK):
        path = path.replace(expected, "as without")
    elif path not in (families_with_lora.FAILS_BY_ITSELF, "FAILED"):
        path, cause = "FAILED", f"It is {path}, and without LoRA {expected}. {cause}"
    return "lora", family, path, cause


def save_for_readers(root, case):
    """The family's folders, with and without a rotary scaling."""
    folders = []
    for scaling in programs.SCALINGS:
        try:
            folders.append(programs.save_family(*case, root / "-".join([*case, scaling]), scaling))
        except (families.NotBuilt, UserError):
            break
        except Exception:
            print(case, traceback.format_exc()[-1500:], flush=True)
            return [root / "failed"]
        if "rope_parameters" not in (folders[0] / "config.json").read_text():
            break
    return folders


def outcomes_for_readers(cases):
    """Each family that both versions know, under the first task that has it."""
    module_of = transformers.models.auto.configuration_auto.model_type_to_module_name
    firsts = {family: (kind, family) for kind, family in reversed(cases) if kind != "tags"}
    cases = [
        firsts[family]
        for family in sorted(firsts)
        if (programs.OLD / "transformers/models" / module_of(family)).exists()
    ]
    with tempfile.TemporaryDirectory() as root, multiprocessing.get_context("fork").Pool(2) as pool:
        saved = dict(zip(cases, pool.map(partial(save_for_readers, Path(root)), cases, 1), strict=True))
        folders = [folder for own in saved.values() for folder in own]
        halves = pool.map(programs.read_with_transformers_4, [folders[::2], folders[1::2]])
    found = dict(zip(folders[::2] + folders[1::2], halves[0] + halves[1], strict=True))
    for (_, family), own in saved.items():
        results = {found[folder] for folder in own} - {"unknown"}
        print(f"readers {family}: {[found[folder] for folder in own]}", flush=True)
        if results:
            yield "readers", family, "the same" if results == {"same"} else UNLIKE.get(family, "FAILED")


def run_all(function, cases, before=None):
    with multiprocessing.get_context("fork").Pool(2, before, maxtasksperchild=40) as pool:
        for kind, family, path, cause in pool.imap(function, cases):
            print(f"{kind} {family}: {path} {cause}", flush=True)
            yield kind, family, path


def is_text_to_text(family):
    """transformers lists its audio chat models there too. They are swept as towers."""
    return "audio_config" not in transformers.CONFIG_MAPPING[family].sub_configs and (
        family not in families.KINDS["tower"][2] or "t5" in family
    )


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    cases = [(kind, family) for kind, (*_, names) in families.KINDS.items() for family in names]
    cases = [(kind, family) for kind, family in cases if kind != "causal" or ("tower", family) not in cases]
    cases = [(kind, family) for kind, family in cases if kind != "seq2seq" or is_text_to_text(family)]
    kinds = wanted - {"readers"}
    cases = [case for case in cases if not kinds or kinds & set(case)]
    results = list(outcomes_for_readers(cases))
    results += [] if "readers" in wanted else run_all(outcome, cases)
    causal = [result for result in results if result[0] in ("causal", "tower") and result[2] != "untested"]
    found = defaultdict(list)
    for kind, family, path in [*results, *run_all(outcome_with_lora, causal, gpus.enter)]:
        found[kind, path].append(family)
    if not kinds:
        page = ROOT / "docs/families.md"
        start, _, table = page.read_text().partition("From transformers")
        lines = [f"From transformers {transformers.__version__}:\n\n| task | path | families |\n| --- | --- | --- |"]
        if wanted:  # The other rows stay.
            lines += [line for line in table.splitlines()[4:] if TITLES["readers"] not in line]
        for kind, path in sorted(found, key=lambda key: (list(TITLES).index(key[0]), key[1])):
            names = "all the others above" if path == "as without" else ", ".join(found[kind, path])
            lines.append(f"| {TITLES[kind]} | {path} ({len(found[kind, path])}) | {names} |")
        page.write_text(start + "\n".join(lines) + "\n")
    return int(any(path == "FAILED" for _, path in found))


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:])))
