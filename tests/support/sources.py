"""Other forms of a tiny checkpoint."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file


def wrap(text, folder, body="model.language_model.", head="lm_head.", **outer):
    shutil.copytree(text, folder, dirs_exist_ok=True)
    weights = {
        name.replace("model.", body).replace("lm_head.", head): tensor
        for name, tensor in load_file(text / "model.safetensors").items()
    }
    beside = "vision_tower.q_proj.weight", "model.multi_modal_projector.weight", "mtp.fc.weight"
    weights |= {name: np.ones((4, 4), "f") for name in beside}
    save_file(weights, folder / "model.safetensors")
    inner = json.loads((text / "config.json").read_text())
    config = {"model_type": "llava", "text_config": inner, "vocab_size": 7} | outer
    (folder / "config.json").write_text(json.dumps(config))
    return folder
