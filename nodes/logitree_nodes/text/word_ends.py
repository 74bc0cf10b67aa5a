"""Whether a tokenizer's tokens ever join a space to the word before it."""

import json
import re
import sys
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

# The parts of a pattern that cannot match a space, and the alternatives that are made of them.
_SOLID = r"""(?:
    \\p\{[LMN][a-z]?\} | \[(?:\\p\{[LMN][a-z]?\}|\\[rn]|/)+\] | \[\^\\s(?:\\p\{\w+\})+\]
    | '[a-z]+ | \(\?i:'[a-z]+(?:\|'[a-z]+)*\)
)(?:[?*+]|\{\d,\d\})?"""
_LEAD = r"(?:[ ]\?|\\s\*|\[\^\\r\\n(?:\\p\{\w+\})+\]\?)?"
_ALTERNATIVE = rf"(?:{_LEAD}(?:{_SOLID})+|\\s\+\(\?!\\S\))"
_CUTS_AT_WORD_ENDS = re.compile(rf"(?:{_ALTERNATIVE}\|)+\\s\+", re.VERBOSE)

_SPACE = "\u2581"  # SentencePiece's.
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}


def joining_characters(tokenizer: Tokenizer) -> str | None:
    """Those after which a space may not end a word, beside white space. None if any may be one."""
    if tokenizer.post_processor or tokenizer.get_vocab_size() >= sys.maxunicode:
        return None
    added = tokenizer.get_added_tokens_decoder().values()
    if any(token.single_word for token in added):
        return None
    inside = {x for token in added for x in re.findall(r"(\S) ", token.content)}
    if is_byte_level(tokenizer):
        joining = {token.content[-1] for token in added if token.rstrip}
    elif _is_sentencepiece(tokenizer):
        # What follows an added token is a new text, and may get a dummy space.
        joining = {_SPACE, *(token.content[-1] for token in added)}
        joining.update(re.findall(f"(.){_SPACE}", "\n".join(tokenizer.get_vocab())))
    else:
        return None
    found = "".join(sorted(joining | inside))
    return None if "a" in found else found  # `word_cache` needs a word that it can be sure of.


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """Most of these first cut a text by a pattern that never joins a space to a letter or sign."""
    normalizers = _steps(tokenizer.normalizer, "normalizers")
    *first, last = _steps(tokenizer.pre_tokenizer, "pretokenizers") or [{"type": None}]
    if normalizers not in ([], [{"type": "NFC"}]) or last["type"] != "ByteLevel":
        return False
    splits = [step for step in first if step["type"] != "Digits"]
    is_cut = all(map(_cuts_at_word_ends, splits)) and bool(splits or last["use_regex"])
    return is_cut and not last["add_prefix_space"]


def _is_sentencepiece(tokenizer: Tokenizer) -> bool:
    """These merge over a whole text, but a merge across a word's end needs a token that has one."""
    normalizers = _steps(tokenizer.normalizer, "normalizers")
    splitters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    model, replaces = tokenizer.model, _REPLACE in normalizers
    if not isinstance(model, BPE) or tokenizer.token_to_id(_SPACE) is None:
        return False
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    if any(step not in (_PREPEND, _REPLACE) for step in normalizers):
        return False
    if replaces:  # Then a split at spaces, as Gemma's, finds none.
        splitters = [step for step in splitters if step.get("pattern") != {"String": " "}]
    kinds = [(step["type"], step.get("replacement")) for step in splitters]
    return kinds == [("Metaspace", _SPACE)] or (replaces and not kinds)


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    found = json.loads(part.__getstate__()) if part is not None else {key: []}
    return list(found.get(key, [found]))


def _cuts_at_word_ends(step: dict[str, Any]) -> bool:
    keeps_matches = (step.get("behavior"), step.get("invert")) in [
        ("Isolated", False),
        ("Removed", True),
    ]
    pattern = step["type"] == "Split" and keeps_matches and step["pattern"].get("Regex")
    return bool(pattern and _CUTS_AT_WORD_ENDS.fullmatch(pattern))
