"""Chats through the `openai` package, unchanged."""

import json
from itertools import chain
from os.path import commonprefix

import numpy as np
import openai
import pytest

from tests.support import chats, checkpoints, oracle, servers, tokenizers
from tests.support.checkpoints import CONTEXT

TOKENIZER = tokenizers.sentencepiece()
CHAT = [{"role": "system", "content": "The capital"}, {"role": "user", "content": " Hi "}]
CLOSED = "<s>[system]The capital</s>[user]Hi</s>"
STARTED = [*CHAT, {"role": "assistant", "content": "I like"}]
NO_END = {"2": -100}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
FORCED = {"type": "function", "function": {"name": "tide"}}


def api_of(server):
    return openai.OpenAI(base_url=f"{server.url()}/v1", api_key="none", max_retries=0)


def chatter(server):
    create = api_of(server).chat.completions.create
    return lambda messages=CHAT, **options: create(model="any", messages=messages, **options)


@pytest.fixture
def chat(front):
    return chatter(front)


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def only(name):
    return {str(TOKENIZER.token_to_id(name)): 100}


def check_greedy_reply(chat, folder, text, messages, **options):
    """`text` is what the template should make of the messages."""
    options |= {"temperature": 0, "logit_bias": NO_END, "logprobs": True, "top_logprobs": 3}
    reply = chat(messages, max_completion_tokens=3, **options)
    after = oracle.greedy(folder, ids := encode(text), 3, never=(0, 1, 2))
    rows = oracle.forward(folder, ids + after[:-1])[len(ids) - 1 :]
    rows -= np.logaddexp.reduce(rows, axis=1, keepdims=True)
    content = reply.choices[0].logprobs.content
    np.testing.assert_allclose([x.logprob for x in content], rows[range(3), after], atol=1e-4)
    best = [[other.logprob for other in x.top_logprobs] for x in content]
    np.testing.assert_allclose(best, -np.sort(-rows)[:, :3], atol=1e-4)
    before, whole = TOKENIZER.decode(ids), TOKENIZER.decode(ids + after)
    assert reply.choices[0].message.content == whole.removeprefix(commonprefix([before, whole]))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(ids), len(ids) + 3)


@pytest.mark.parametrize(
    ("messages", "fields", "ending"),
    [
        (CHAT, {}, "[assistant]"),
        ([CHAT[0], chats.typed("user", "H", "i")], {}, "[assistant]"),
        (CHAT, {"add_generation_prompt": False}, ""),
        (CHAT, {"tools": chats.TOOLS, "tool_choice": "none"}, "[assistant]"),
        (STARTED, {}, "[assistant]I like</s>[assistant]"),
        (STARTED, {"continue_final_message": True}, "[assistant]I like"),
        (STARTED, {"chat_template_kwargs": {"continue_final_message": True}}, "[assistant]I like"),
    ],
)
def test_a_reply_goes_on_from_the_template(chat, llama, messages, fields, ending):
    check_greedy_reply(chat, llama, CLOSED + ending, messages, extra_body=fields)


def test_an_isolated_part_attends_to_itself_alone(chat, llama):
    parts = [{"text": "The capital", "isolated": True}, {"text": "I like", "isolated": True}]
    options = {"max_tokens": 1, "logit_bias": only("▁yes"), "logprobs": True}
    [token] = chat([{"role": "user", "content": parts}], **options).choices[0].logprobs.content
    pieces = list(map(encode, ["<s>[user]", "The capital", "I like", "</s>[assistant]"]))
    spans = [number for number, ids in enumerate(pieces[:-1]) for _ in ids]
    expected = oracle.score_pair(llama, [*chain(*pieces)], encode("yes"), spans)["sum"]
    assert token.logprob == pytest.approx(expected, abs=1e-4)


def test_tools_variables_and_a_token_that_looks_like_a_byte(tmp_path):
    folder = checkpoints.write_llama(tmp_path)
    (wider := tokenizers.sentencepiece()).add_tokens([r"\xff"])
    wider.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(chats.FOR_STRINGS)
    messages = [chats.ASKED, chats.called('{"port": "Oban"}'), chats.RESULT]
    text = (
        f"<s>{json.dumps(chats.TOOLS, ensure_ascii=False)}[user] Sail? </s>"
        "[assistant](Hm)tide:port=Oban</s>[tool]High</s>[assistant]()"
    )
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    with servers.embedded(folder) as server:
        chat = chatter(server)
        check_greedy_reply(chat, folder, text, messages, tools=chats.TOOLS, extra_body=variables)
        [choice] = chat(max_tokens=1, logit_bias=NO_END, logprobs=True, top_logprobs=400).choices
    top = choice.logprobs.content[0].top_logprobs
    assert {bytes(x.bytes) for x in top if x.token.endswith(r"\xff")} == {b"\xff", rb" \xff"}


def test_bytes_spell_parts_of_characters(chat):
    options = {"max_tokens": 2, "logprobs": True, "top_logprobs": 400}
    [choice] = chat(logit_bias=only("<0xF0>"), **options).choices
    assert [(x.token, x.bytes) for x in choice.logprobs.content] == [(r"\xf0", [0xF0])] * 2
    spelt = {bytes(x.bytes) for x in choice.logprobs.content[0].top_logprobs}
    assert spelt >= {b" basketball", *(bytes([byte]) for byte in range(256))}


def test_a_stream_adds_up_to_the_whole(front, chat):
    options = {"n": 3, "seed": 5, "max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    options |= {"logit_bias": NO_END, "stream_options": {"include_usage": True}}
    whole = chat(**options)
    with api_of(front).chat.completions.stream(model="any", messages=CHAT, **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        added = stream.current_completion_snapshot

    def said(reply):
        return [(x.message.role, x.message.content, x.logprobs.content) for x in reply.choices]

    assert said(added) == said(whole) and len({x.message.content for x in whole.choices}) == 3
    assert [x.finish_reason for x in added.choices] == ["length"] * 3
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    prompt = len(encode(CLOSED + "[assistant]"))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, 24)


def test_how_a_reply_ends(chat):
    [stopped] = chat(logit_bias=only("▁yes"), stop="s y").choices
    assert (stopped.message.content, stopped.finish_reason) == (" ye", "stop")
    assert stopped.logprobs is None
    [ended] = chat(logit_bias=only("</s>"), logprobs=True).choices
    assert (ended.message.content, ended.finish_reason, ended.logprobs.content) == ("", "stop", [])
    full = chat([{"role": "user", "content": "Hi" + " yes" * 270}], logit_bias=only("▁yes"))
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", CONTEXT + 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": chats.TOOLS}, "template leaves out tools"),
        ({"tools": chats.TOOLS, "tool_choice": "required"}, "tool_choice must be"),
        ({"tools": chats.TOOLS, "tool_choice": FORCED}, "tool_choice must be"),
        ({"tools": [FORCED | {"function": {"strict": True}}]}, r"tools\[0\].function.strict"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\] must be"),
        ({"parallel_tool_calls": False}, "parallel_tool_calls must be"),
        ({"response_format": {"type": "json_object"}}, "response_format must be"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, r"\[0\], of type image_url"),
        ({"messages": [{"content": "Hi"}]}, "role"),
        ({"messages": [{"role": "user", "content": " yes" * CONTEXT}]}, f"takes {CONTEXT}"),
        ({"modalities": ["text", "audio"]}, "modalities must be"),
        ({"reasoning_effort": "low"}, "reasoning_effort must be"),
        ({"store": True}, "store must be"),
        ({"frequency_penalty": 1}, "frequency_penalty must be"),
        ({"web_search_options": {}}, "unknown field `web_search_options`"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "both set"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(chat, fields, cause):
    for stream in False, True:
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            chat(stream=stream, extra_body=fields)
        assert caught.value.type == "invalid_request_error"
