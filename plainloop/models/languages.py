"""Translation models whose tokenizer writes a language code into the source and the target."""

from plainloop.config import Model
from plainloop.errors import UserError, choices
from plainloop.models.load import Tokenizer, load_tokenizer


def _takes_languages(tokenizer: Tokenizer) -> bool:
    return hasattr(tokenizer, "set_src_lang_special_tokens")


def load_translation_tokenizer(tokenizer: Tokenizer, options: Model, held: Tokenizer | None) -> Tokenizer:
    """`tokenizer`, or if it takes languages, one that knows them. It saves them too."""
    given = {"src_lang": options.source_language, "tgt_lang": options.target_language}
    if not _takes_languages(tokenizer):
        if any(given.values()):
            raise UserError(
                f"The tokenizer of '{options.name}' takes no languages. Remove model.source_language and "
                "model.target_language; a model such as T5 is told in the source's text."
            )
        return tokenizer
    # A source language of its own is a mere default, unless it was saved with a target language.
    wanted = {key: code or (tokenizer.tgt_lang and getattr(tokenizer, key)) for key, code in given.items()}
    codes = getattr(tokenizer, "lang_code_to_id", None) or [t.strip("_") for t in tokenizer.get_added_vocab()]
    for key, code in zip(("source_language", "target_language"), wanted.values(), strict=True):
        if not code or code.strip("_") not in [known.strip("_") for known in codes]:
            known = [known for known in codes if known[:1].isalpha() or known[:1] == "_"]
            problem = f"unknown code '{code}'" if code else f"'{options.name}' must be told its languages"
            raise UserError(f"model.{key}: {problem}. Use {choices(code or 'en', known, 250)}")
    return load_tokenizer(options, held, **wanted)


def language_token(tokenizer: Tokenizer) -> tuple[int | None, bool]:
    """The target's language code, if it has one, and whether that stands before the text."""
    if not _takes_languages(tokenizer):
        return None, False
    ids = tokenizer(text_target="")["input_ids"]
    code = next(token for token in ids if token != tokenizer.eos_token_id)
    return code, ids[-1] != code
