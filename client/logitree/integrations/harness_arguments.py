"""Arguments of lm-eval's other models, with the values that ask for what we do anyway."""

from typing import Any

Arguments = dict[str, Any]

_ANY_FLAG = True, False
USUAL_FOR_MODEL: dict[str, tuple[object, ...]] = {
    "trust_remote_code": _ANY_FLAG,  # It only permits.
    "use_fast_tokenizer": (True,),
    "logits_cache": _ANY_FLAG,
    "parallelize": (False,),
    "truncation": (False,),
    "backend": ("default", "causal"),
    "attn_implementation": ("sdpa", "eager", "flash_attention_2"),
    "load_in_4bit": (False,),
    "load_in_8bit": (False,),
    "revision": ("main",),
}
OF_THE_HARNESS = "do_sample", "max_gen_toks", "until"
USUAL_FOR_GENERATION: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["num_beams", "num_return_sequences", "n", "best_of", "typical_p"], (1,)),
    **dict.fromkeys(["repetition_penalty", "length_penalty"], (1,)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_p"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "min_new_tokens", "min_length"], (0,)),
    **dict.fromkeys(["use_cache", "early_stopping"], _ANY_FLAG),
}


def less_the_usual(given: Arguments, usual: dict[str, tuple[object, ...]]) -> Arguments:
    for name in given.keys() & usual.keys():
        if given[name] not in (*usual[name], None):
            raise ValueError(f"logitree cannot honour {name}={given[name]}, only {usual[name][0]}")
    return {name: value for name, value in given.items() if name not in usual}
