"""A chat's ids, against those of transformers' apply_chat_template."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from logitree_nodes import InputError, Request, Setup
from logitree_nodes.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.chats import (
    ASKED,
    FOR_LISTS,
    FOR_STRINGS,
    RESULT,
    TOOLS,
    called,
    typed,
    write_files,
)
from tests.support.random_tokenizers import Nodes

pytestmark = pytest.mark.reference

REPLY = {"add_generation_prompt": True}
ANSWER = {"role": "assistant", "content": "Yes", "thinking": "Hm", "tool_calls": None}
CHATS = [
    ([ASKED], REPLY | {"enable_thinking": False}),
    ([{"role": "system", "content": "Be brief"}, ASKED, ANSWER, ASKED], REPLY),
    ([ASKED, ANSWER, RESULT], REPLY | {"tools": TOOLS}),
    ([ASKED, ANSWER], {"add_generation_prompt": False}),
    ([ASKED, ANSWER], {"continue_final_message": True}),
]
CALLING = [([ASKED, called({"at": "é"}) | {"content": ""}, RESULT], REPLY | {"tools": TOOLS})]
THOUGHT = {"type": "thinking", "thinking": "Hm"}
LISTED = [
    ([typed("system", "a "), typed("user", " b", "c\n")], REPLY),
    ([ASKED, ANSWER | {"content": [THOUGHT, {"type": "text", "text": "No"}]}, ASKED], REPLY),
    ([ASKED, typed("assistant", "a", "b")], {"continue_final_message": True}),
    ([ASKED, ANSWER], {"continue_final_message": "reasoning_content"}),
]
NAMED = [{"name": "default", "template": FOR_LISTS}, {"name": "tool_use", "template": FOR_STRINGS}]


def check(transformers, folder, target, chats):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    Nodes(folder, target, vocabulary=len(theirs))
    ours = Tokenizer(Setup(target))
    for messages, variables in chats:
        chat = json.dumps(variables | {"messages": messages})
        texts = {"messages": chat, "continuation": "a", "boundary": "separate"}
        inputs = {name: np.array([[text.encode()]], object) for name, text in texts.items()}
        expected = theirs.apply_chat_template(messages, **variables).input_ids
        assert ours.infer(Request(inputs))["prompt_ids"][0].tolist() == expected, chat


@pytest.mark.parametrize("write", [checkpoints.write_llama, checkpoints.write_gpt2])
@pytest.mark.parametrize(
    ("files", "chats"),
    [
        ({"chat_template.jinja": FOR_STRINGS}, CHATS + CALLING),
        ({"chat_template.jinja": FOR_LISTS}, CHATS + LISTED),
        ({"tokenizer_config.json": {"chat_template": NAMED, "bos_token": "<s>"}}, CHATS + CALLING),
        (
            {
                "chat_template.jinja": FOR_LISTS,
                "additional_chat_templates/tool_use.jinja": FOR_STRINGS,
            },
            CHATS + CALLING,
        ),
    ],
    ids=["strings", "lists", "named", "files"],
)
def test_small_templates(transformers, tmp_path, write, files, chats):
    (folder := tmp_path / "source").mkdir()
    named = {"bos_token": "<s>", "eos_token": "</s>"} if write is checkpoints.write_llama else {}
    write_files(write(folder), {"tokenizer_config.json": named} | files)
    check(transformers, folder, tmp_path / "to", chats)


def test_smollm3(transformers, tmp_path):
    for name in "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        hf_hub_download("HuggingFaceTB/SmolLM3-3B", name, local_dir=tmp_path / "source")
    check(transformers, tmp_path / "source", tmp_path / "to", CHATS)
    with pytest.raises(InputError, match=r"leaves out messages\[1\].tool_calls\[0\]"):
        check(transformers, tmp_path / "source", tmp_path / "again", CALLING)
