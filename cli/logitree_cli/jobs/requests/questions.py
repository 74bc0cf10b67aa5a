"""The requests that one row makes, and what it takes to read their results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from logitree import InvalidRequestError
from logitree.core.routes.choose import ChoiceRequest
from logitree.core.routes.score import TextRequest
from logitree_cli.jobs.commands import SIDES, Command
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers.rows import Row
from logitree_cli.jobs.requests.blanks import Blanks
from logitree_cli.jobs.requests.fields import as_chat
from logitree_cli.jobs.requests.labels import Labels
from logitree_cli.jobs.requests.preferences import Chats, Texts, is_preference, read_preference
from logitree_cli.jobs.requests.templates import Templates
from logitree_cli.options import JobOptions

_FOR_CHATS = "sum", "per_token", "per_char"


class Question(NamedTuple):
    requests: Sequence[Any]  # One, but a preference between chats has one for each side.
    extra: dict[str, Any]  # The fields that none of them uses.
    labels: Labels | None = None  # All the rest is for `choose`.
    method: str = "sum"
    blanks: Sequence[ChoiceRequest] = ()
    is_preference: bool = False
    first_message: int | None = None  # Of a chat's answers.
    to_train_on: Texts | Chats | None = None  # A preference that is scored as a trainer would.


class Asker:
    def __init__(
        self, command: Command, options: JobOptions, templates: Templates, notice: Notices
    ) -> None:
        self._command, self._is_chat, self._notice = command, options.chat, notice
        self._wants_words = options.per == "word"
        if options.per == "token" and options.fields.keys() & {"words", "word_correction"}:
            notice("--words and --word-correction are ignored, since there is no --per word")
        self._labels = Labels.of_flags(options.label) if options.label else None
        if self._labels and "choices" in (*options.fields, *templates.fields):
            raise InvalidRequestError("--label gives the choices, so no other flag may")
        self._blanks = Blanks(templates, options.blank) if options.calibrate else None
        if options.blank and not options.calibrate:
            notice("--blank is ignored, since there is no --calibrate")

    def ask(self, row: Row, fields: Mapping[str, Any]) -> Question:
        if self._command.takes("messages") and "prompt_ids" not in fields:
            fields = self._command.kinds[0].standard(fields)
        if self._labels:
            fields = {**fields, "choices": self._labels.spellings}
        if self._command.takes("choices") and is_preference(fields):
            return self._preference(fields)
        request = self._parse(fields)
        if self._wants_words:
            if not isinstance(request, TextRequest):
                raise InvalidRequestError("--per word needs a text, and the row has ids")
            request.words = True
        if not isinstance(request, ChoiceRequest):
            return Question([request], request.extra)
        if self._blanks and request.method != "sum":
            raise InvalidRequestError(f"--calibrate needs the method sum, not {request.method}")
        blanks = list(map(self._parse, self._blanks.of(row, fields))) if self._blanks else ()
        labels = self._labels or Labels.of_choices(request.choices)
        return Question([request], request.extra, labels, request.method, blanks)

    def _parse(self, fields: Mapping[str, Any]) -> Any:
        if self._is_chat and "prompt_ids" in fields:
            raise InvalidRequestError("--chat needs a prompt of text, and the row has ids")
        return self._command.parse(as_chat(fields) if self._is_chat else fields)

    def _preference(self, fields: Mapping[str, Any]) -> Question:
        if self._blanks:
            raise InvalidRequestError("--calibrate is for labels, and the row is a preference")
        pair = read_preference(fields, as_chat=self._is_chat)
        if not pair.prompt:
            self._notice(
                "Some chosen and rejected have no prompt, and share none. If a column has it, "
                "pass --column prompt=NAME"
            )
        rest = {name: x for name, x in fields.items() if name not in (*SIDES, "prompt", "messages")}
        question = (
            _between_chats(pair, rest) if isinstance(pair, Chats) else _between_texts(pair, rest)
        )
        if not question.requests[0].add_eos:
            return question
        if isinstance(pair, Chats) and max(map(len, pair.answers)) > 1:
            why = "a side has several messages, of which TRL would score the user's too"
        elif isinstance(pair, Texts) and question.method != "sum":
            why = "their method is not sum"
        else:
            return question._replace(to_train_on=pair)
        self._notice(f"Some rows have no ref_chosen_logps, since {why}")
        return question


def _between_texts(pair: Texts, rest: dict[str, Any]) -> Question:
    request = ChoiceRequest.parse(rest | {"prompt": pair.prompt, "choices": pair.answers})
    labels = Labels.of_choices(pair.answers, SIDES)
    return Question([request], request.extra, labels, request.method, is_preference=True)


def _between_chats(pair: Chats, rest: dict[str, Any]) -> Question:
    """Each side is scored as turns, so that its end marker counts, and it may be empty."""
    asked = ChoiceRequest.parse(rest | {"messages": pair.prompt, "choices": SIDES})
    if asked.method not in _FOR_CHATS:
        raise InvalidRequestError(
            f"the method for a preference between chats is one of {', '.join(_FOR_CHATS)}, "
            f"not {asked.method}"
        )
    options = {name: x for name, x in rest.items() if name not in (*asked.extra, "method")}
    requests = [TextRequest.parse(options | {"messages": pair.prompt + x}) for x in pair.answers]
    replies = (
        [x.get("content") for x in side if x["role"] == "assistant"] for side in pair.answers
    )
    labels = Labels.of_choices(list(map(_text, replies)), SIDES)
    return Question(requests, asked.extra, labels, asked.method, (), True, len(pair.prompt))


def _text(content: object) -> str:
    """Of a message's content, or of several."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    return _text(content.get("text")) if isinstance(content, dict) else str(content or "")
