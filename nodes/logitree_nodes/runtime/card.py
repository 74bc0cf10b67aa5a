"""What the nodes need to know about a built model, stored beside its graphs."""

import logging
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from logitree_nodes.runtime import digests
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.disk import reading
from logitree_nodes.runtime.generation_config import GenerationConfig
from logitree_nodes.runtime.node import InputError, ModelError

_log = logging.getLogger(__name__)

FORMAT_VERSION = 6
"""Covers the card, the names of the files below, and the inputs and outputs of the graphs.

Formats 1 to 3 have no fingerprint and no digests, and up to format 4 no head gives ranks or
entropy. In format 5 no head gives its hidden states, and a model in 16 bits is `paged`, which
`graphs/paged.py` migrates.
"""


class Feature(IntEnum):
    """What only a new build can give a stored model, with the first format that has it."""

    CHATS_AND_PARTS = 2  # A chat template, and graphs that can move and isolate a block.
    C_KERNELS = 3  # Our operators, and a head that gives summaries.
    FLOAT16_GRAPHS = 5  # Before, a model in float16 had the graphs of one in float32.
    GENERATION_CONFIG = 6  # Before, the card only named those settings.


CARD_FILE = "card.json"
TOKENIZER_FILE = "tokenizer.json"
TRUNK_FILE = "trunk.onnx"
HEAD_FILE = "head.onnx"
EXPORT_FILE = "export/model.onnx"  # In a folder, beside the data files that it names.
GRAPH_FILES = "*.onnx*", "export/*"  # Patterns, for their data too.


class StateTokens(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A model's extra input embeddings, and the markers that say where they may stand."""

    count: int
    user_id: int
    assistant_id: int
    end_id: int


class Card(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str = ""  # The Hugging Face id, or the folder's name.
    fingerprint: str = ""  # Of its source files and its precision.
    vocabulary: int  # The width of the logits, which may be more than the tokenizer has.
    context: int
    padded: bool = False  # It has a user's export, and no trunk or head.
    precision: str = "float32"  # Of the trunk and the head.
    for_kernels: bool = False  # They are written in the operators of the C kernels.
    for_cuda: bool = False  # Or in those of the CUDA kernels.
    paged: bool = False  # Or their attention reads pages.
    head_size: int = 0  # The smallest.
    hidden_size: int = 0  # Of the rows that the head projects, if it can give them out.
    banned_ids: tuple[int, ...] = ()
    bos_id: int | None = None
    eos_id: int | None = None
    end_ids: tuple[int, ...] = ()  # Besides `eos_id`, those that end a generation.
    state_tokens: StateTokens | None = None
    rotary: bool = False  # Its positions are not learned, so a block can move.
    short_context: int = (
        0  # If not 0, a longer sequence has this offset in the tables of positions.
    )
    recurrent: bool = False  # Some layers carry a state from token to token.
    chat_template: str | None = None
    named_templates: dict[str, str] = {}  # Its others, such as tool_use.
    special_tokens: dict[str, str] = {}  # By role, such as bos_token, for the template.
    splits_special: bool = False  # A special token's name in a text is encoded as plain text.
    generation: GenerationConfig = GenerationConfig()
    unapplied: tuple[str, ...] = ()  # The other settings of generation_config.json, as name=JSON.
    word_starts: bytes | None = None  # A bit for each id, which is set if it starts with a space.

    @property
    def start_id(self) -> int | None:
        """What stands for an empty prompt."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def embeddings(self) -> int:
        """How many ids it can be fed."""
        return self.vocabulary + (self.state_tokens.count if self.state_tokens else 0)

    def lacks(self, feature: Feature) -> bool:
        return self.format_version < feature

    def offset(self, length: int) -> int:
        return self.short_context if length > self.short_context else 0

    def check_isolation(self) -> None:
        if self.padded:
            raise InputError("an ONNX export cannot isolate a part: serve the model's safetensors")
        if self.recurrent:
            raise InputError(
                "a model with recurrent layers cannot isolate a part, since its state runs through "
                "all the tokens: send the parts without `isolated`"
            )
        if self.lacks(Feature.CHATS_AND_PARTS):
            raise InputError("this model was built before isolated parts: build it again")

    def check_extras(self) -> None:
        if self.word_starts is None:
            raise InputError("this model was built before entropy, ranks and words: build it again")

    def check_hidden(self) -> None:
        if self.padded:
            raise InputError(f"{self.name} is an ONNX export, which gives no hidden states")
        if not self.hidden_size:
            raise InputError(f"{self.name} was built before divergence: build it again")

    def word_marks(self, vocabulary: int) -> Floats:
        """1 for each id that brings the space before a word, and else 0."""
        self.check_extras()
        if not self.word_starts:
            raise InputError(
                "this model's tokenizer puts no space before a word, so its words need no "
                "correction: leave out word_correction"
            )
        packed = np.frombuffer(self.word_starts, np.uint8)
        return np.unpackbits(packed, count=vocabulary).astype(np.float32)

    def write(self, folder: Path) -> None:
        (folder / CARD_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @staticmethod
    def read(folder: Path) -> "Card":
        """Checks the card and the tokenizer beside it. The back end checks the graphs."""
        with reading(path := folder / CARD_FILE):
            if not path.is_file():
                raise ModelError(
                    f"{folder} holds no built model, since it has no {CARD_FILE}: write a "
                    "repository with `logitree build`"
                )
            stored = path.read_bytes()
        try:
            fields = msgspec.json.decode(stored, type=dict[str, object])
            if (version := fields.get("format_version")) not in range(1, FORMAT_VERSION + 1):
                raise ModelError(
                    f"{path} has format version {version}, and this logitree reads 1 to "
                    f"{FORMAT_VERSION}: upgrade logitree, or build the model again"
                )
            card = msgspec.convert(fields, Card)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise digests.DamageError(path, f"is damaged ({error})") from None
        digests.check(folder, CARD_FILE, TOKENIZER_FILE)
        if card.fingerprint and not digests.read(folder):
            _log.warning("%s has no %s, so its files are not checked", folder, digests.DIGESTS_FILE)
        return _with_generation(card) if card.lacks(Feature.GENERATION_CONFIG) else card


def _with_generation(card: Card) -> Card:
    """From the settings that it names. A long value was cut short, and stays unapplied."""
    settings, named = {}, [text.partition("=") for text in card.unapplied]
    for name, _, value in named:
        with suppress(msgspec.DecodeError):
            settings[name] = msgspec.json.decode(value)
    config = GenerationConfig.among(settings)
    rest = tuple("".join(x) for x in named if not config.applies(x[0]))
    return replace(card, generation=config, unapplied=rest)
