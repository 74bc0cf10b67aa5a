"""Fetches a checkpoint from the Hugging Face Hub."""

import errno
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    is_offline_mode,
    list_repo_files,
    parse_safetensors_file_metadata,
    snapshot_download,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from logitree_nodes.builds.identity import SETTINGS
from logitree_nodes.builds.origin import Origin
from logitree_nodes.models.checkpoint.adapter import ADAPTER_CONFIG
from logitree_nodes.models.checkpoint.tensors import Tensor
from logitree_nodes.runtime.disk import cannot_write
from logitree_nodes.runtime.node import ModelError

_HEADER_BYTES = 32 << 20  # A GGUF file's has its whole vocabulary.
_BY_STATUS = {
    403: "accept its terms on huggingface.co, and set HF_TOKEN to a token that may read it",
    429: "it has had too many requests, so wait a few minutes, or set HF_TOKEN for a higher limit",
    **dict.fromkeys([500, 502, 503, 504], "it is out of service, so try again later"),
}
_OF_THE_DISK = [
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES),
    *(errno.EROFS, errno.ENOTDIR, errno.EEXIST),
]


class Repository(Origin):
    """`model` is an id, with `@` and a revision if it is not the main branch."""

    is_local = False

    def __init__(self, model: str) -> None:
        self._model, self._wanted = model, [*SETTINGS, ADAPTER_CONFIG]
        self._name, _, revision = model.partition("@")
        self._revision = revision or None
        self.fetch()
        super().__init__(self.folder)
        try:
            self.names = list_repo_files(self._name, revision=self._revision)
        except Exception:  # Whatever keeps the Hub out of reach, what is cached may do.
            if not any(name.endswith((".safetensors", ".onnx", ".gguf")) for name in self.names):
                raise _out_of_reach(model) from None

    def fetch(self, *names: str) -> None:
        """With all earlier ones, so that they are of one commit."""
        self._wanted += map(glob.escape, names)
        with _explained(self._model):
            self.folder = Path(
                snapshot_download(self._name, revision=self._revision, allow_patterns=self._wanted)
            )

    def tensors(self, path: Path) -> dict[str, Tensor]:
        """Of a file that has not been fetched, only the header is read."""
        if path.exists():
            return super().tensors(path)
        with _explained(self._model):
            header = parse_safetensors_file_metadata(self._name, path.name, revision=self._revision)
        return {name: Tensor.unread(x.dtype, tuple(x.shape)) for name, x in header.tensors.items()}

    def outline(self, name: str, scratch: Path) -> Path:
        if (self.folder / name).exists():
            return super().outline(name, scratch)
        with _explained(self._model), (path := scratch / Path(name).name).open("wb") as file:
            url = hf_hub_url(self._name, name, revision=self._revision)
            headers = build_hf_headers() | {"range": f"bytes=0-{_HEADER_BYTES - 1}"}
            file.write(get_session().get(url, headers=headers).raise_for_status().content)
            file.truncate(self.size(name))
        return path

    def size(self, name: str) -> int:
        if (self.folder / name).exists():
            return super().size(name)
        with _explained(self._model):
            url = hf_hub_url(self._name, name, revision=self._revision)
            return get_hf_file_metadata(url).size or 0


def _out_of_reach(model: str) -> ModelError:
    why = "HF_HUB_OFFLINE is set" if is_offline_mode() else "check the name and the network"
    return ModelError(
        f"{model} is not a folder, is not built yet, and cannot be fetched from Hugging Face: {why}"
    )


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise ModelError(f"{model} is neither a folder nor a Hugging Face id") from None
    except GatedRepoError:
        raise ModelError(
            f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from None
    except RevisionNotFoundError:
        raise ModelError(f"{model} names a revision that Hugging Face does not have") from None
    except Exception as error:  # Those of the disk, of HTTP and of Xet have no common base.
        # With nothing cached, the library reports a refusal as the cause of a missing entry.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if advice := _BY_STATUS.get(getattr(response, "status_code", 0)):
            raise ModelError(f"Hugging Face refused {model}: {advice}") from None
        if isinstance(error, LocalEntryNotFoundError):
            raise _out_of_reach(model) from None
        for number in _OF_THE_DISK:  # By its words, which are all that Xet passes on.
            if os.strerror(number) in str(error):
                elsewhere = "set HF_HUB_CACHE to another folder"
                raise ModelError(cannot_write(constants.HF_HUB_CACHE, number, elsewhere)) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{model} is not a folder, and fetching it from Hugging Face failed: check the name, "
            f"and set HF_TOKEN if the model is private ({cause})"
        ) from None
