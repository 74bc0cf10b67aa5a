"""Writes tests/formats/packed.zip: tiny models, as AutoAWQ 0.2.9 and AutoGPTQ 0.7.1 pack them.

    pip install --no-deps --target FOLDER autoawq==0.2.9 auto-gptq==0.7.1
    rm -r FOLDER/tests
    PYTHONPATH=FOLDER python -m tests.reference.pack_checkpoints

Beside each are the logprobs that transformers gives the rounded weights that were packed.
"""

import importlib.util
import json
import runpy
import tempfile
import zipfile
from pathlib import Path

from safetensors.numpy import save

from tests.reference.convert_gguf import IDS
from tests.reference.test_families import load, write
from tests.support.reference import reference_logprobs
from tests.support.servers import ROOT

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 80}
SMALL |= {"num_hidden_layers": 1, "tie_word_embeddings": True}
GROUP = 16
CASES = {"awq": ("llama", 4), "gptq4-gpt2": ("gpt2", 4)}
CASES |= {f"gptq{bits}": ("llama", bits) for bits in (2, 3, 4, 8)}


def packed(layer, bits, is_awq):
    """Gives `layer` weights that the format holds exactly. GPTQ's groups are in no order."""
    import torch
    from awq.modules.linear.gemm import WQLinear_GEMM

    matrix = layer.weight.data if isinstance(layer, torch.nn.Linear) else layer.weight.data.T
    outputs, inputs = matrix.shape
    groups = (torch.arange if is_awq else torch.randperm)(inputs).int() // GROUP
    scales = ((1 + torch.rand(outputs, inputs // GROUP)) / 2 ** (bits + 2)).half().float()
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    matrix[:] = (torch.randint(2**bits, matrix.shape) - zeros[:, groups]) * scales[:, groups]
    if is_awq:
        return WQLinear_GEMM.from_linear(layer, bits, GROUP, scales=scales.T, zeros=zeros.T)
    home = Path(importlib.util.find_spec("auto_gptq").origin).parent  # It fails to import whole.
    kind = runpy.run_path(home / "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    own = kind(bits, GROUP, inputs, outputs, layer.bias is not None)
    own.pack(layer, scales, zeros, groups)
    return own


if __name__ == "__main__":
    import transformers

    with zipfile.ZipFile(ROOT / "tests/formats/packed.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (family, bits) in CASES.items():
            with tempfile.TemporaryDirectory() as scratch:
                folder = write(
                    transformers, Path(scratch), family, SMALL | {"n_positions": 96}, narrow=True
                )
                model = load(transformers, folder).float()
                config = json.loads((folder / "config.json").read_text())
            tensors = {k: v for k, v in model.state_dict().items() if "lm_head" not in k}
            for at, layer in model.named_modules():
                if at.endswith(("_proj", "c_attn", "c_fc")):
                    del tensors[f"{at}.weight"]
                    tensors |= packed(layer, bits, name == "awq").state_dict(prefix=f"{at}.")
            logprobs, _ = reference_logprobs(model.double(), IDS[:1], IDS[1:])
            how = {"quant_method": name[:4], "bits": bits, "group_size": GROUP}
            arrays = {k: v.contiguous().numpy() for k, v in tensors.items()}
            archive.writestr(
                f"{name}/config.json", json.dumps(config | {"quantization_config": how})
            )
            archive.writestr(f"{name}/model.safetensors", save(arrays))
            archive.writestr(f"{name}.json", json.dumps([IDS, logprobs.round(6).tolist()]))
