"""Other forms of a tiny checkpoint, and a stand-in for the Hub."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import httpx
import ml_dtypes
import numpy as np
from huggingface_hub import parse_local_safetensors_file_metadata
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from logitree_nodes.builds import hub


def _load(path):
    """`load_file` cannot read FP8."""
    types = {"F32": np.float32, "F16": np.float16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
    stored = deserialize(path.read_bytes())
    return {n: np.frombuffer(x["data"], types[x["dtype"]]).reshape(x["shape"]) for n, x in stored}


def wrap(text, folder, body="model.language_model.", head="lm_head.", **outer):
    shutil.copytree(text, folder, dirs_exist_ok=True)
    weights = {
        name.replace("model.", body).replace("lm_head.", head): tensor
        for name, tensor in _load(text / "model.safetensors").items()
    }
    beside = "vision_tower.q_proj.weight", "model.multi_modal_projector.weight", "mtp.fc.weight"
    weights |= {name: np.ones((4, 4), "f") for name in beside}
    save_file(weights, folder / "model.safetensors")
    inner = json.loads((text / "config.json").read_text())
    config = {"model_type": "llava", "text_config": inner, "vocab_size": 7} | outer
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edited(source, folder, weights, **settings):
    """A copy with these weights, and with more in its config."""
    shutil.copytree(source, folder)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantised(source, folder, config, block=None, scale="weight_scale_inv"):
    """The projections in FP8, and the float32 checkpoint that has the same values."""
    narrow = load_file(source / "model.safetensors")
    wide = dict(narrow)
    for name in [name for name in narrow if name.endswith("_proj.weight")]:
        matrix = wide[name] = narrow[name].copy()
        height, width = block or matrix.shape
        scales = np.zeros((-(-len(matrix) // height), -(-matrix.shape[1] // width)), "f")
        narrow[name] = np.zeros(matrix.shape, ml_dtypes.float8_e4m3fn)
        for row, column in np.ndindex(scales.shape):
            at = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
            scales[row, column] = np.abs(matrix[at]).max() / 448
            narrow[name][at] = matrix[at] / scales[row, column]
            matrix[at] = narrow[name][at].astype("f") * scales[row, column]
        narrow[name.replace("weight", scale)] = scales if block else scales.reshape(())
        unused = "activation_scale" if scale.endswith("inv") else "input_scale"
        narrow[name.replace("weight", unused)] = np.array(3, "f")
    fp8 = edited(source, folder / "fp8", narrow, quantization_config=config)
    return fp8, edited(source, folder / "wide", wide)


QUERY, UP = "model.layers.0.self_attn.q_proj", "model.layers.2.mlp.up_proj"


def write_lora(folder, base, *, edit=None, **settings):
    """Of the tiny Llama, laid out as PEFT saves it. Gives its tensors."""
    random = np.random.default_rng(1)
    shapes = {f"{QUERY}.lora_A": (4, 48), f"{QUERY}.lora_B": (48, 4)}
    shapes |= {f"{UP}.lora_A": (4, 48), f"{UP}.lora_B": (100, 4)}
    tensors = {f"{n}.weight": random.normal(0, 0.2, x).astype("f") for n, x in shapes.items()}
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    stored = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": base and str(base), "r": 4}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 12} | settings))
    return tensors


class Hub:
    """Stands in for Hugging Face, with folders for repositories. `fetched` has what was copied."""

    def __init__(self, monkeypatch, cache, repositories):
        self.repositories, self.fetched, self._cache = repositories, set(), cache
        monkeypatch.setattr(hub, "snapshot_download", self._download)
        monkeypatch.setattr(hub, "list_repo_files", self._names)
        monkeypatch.setattr(hub, "parse_safetensors_file_metadata", self._header)
        monkeypatch.setattr(hub, "hf_hub_url", lambda *at, revision: (*at, revision))
        monkeypatch.setattr(hub, "get_hf_file_metadata", self._metadata)
        monkeypatch.setattr(hub, "get_session", lambda: SimpleNamespace(get=self._part))

    def _folder(self, name, revision):
        return self.repositories[f"{name}@{revision}" if revision else name]

    def _names(self, name, revision):
        folder = self._folder(name, revision)
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def _header(self, name, file, revision):
        return parse_local_safetensors_file_metadata(self._folder(name, revision) / file)

    def _metadata(self, url):
        name, file, revision = url
        return SimpleNamespace(size=(self._folder(name, revision) / file).stat().st_size)

    def _part(self, url, headers):
        name, file, revision = url
        last = int(headers["range"].removeprefix("bytes=0-"))
        content = (self._folder(name, revision) / file).read_bytes()[: last + 1]
        return httpx.Response(206, content=content, request=httpx.Request("GET", "/"))

    def _download(self, name, revision, allow_patterns):
        (snapshot := self._cache / name / str(revision)).mkdir(parents=True, exist_ok=True)
        for file in self._names(name, revision):
            if any(fnmatch(file, x) for x in allow_patterns) and not (snapshot / file).exists():
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(self._folder(name, revision) / file, snapshot / file)
                self.fetched.add(file)
        return snapshot
