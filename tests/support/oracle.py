"""References that share no code with the product.

`forward` is a plain float64 pass over one sequence, so that `make test` needs no torch.
tests/reference holds it against transformers. `score` is the rules, one scalar at a time.
"""

import json
import math

import numpy as np
from safetensors.numpy import load_file


def score(rows, continuation, banned=(), temperature=1.0):
    logprobs, argmax, total = [], [], 0.0
    for row, target in zip(rows, continuation, strict=True):
        row = [float(x) for x in row]
        top = math.nan if any(map(math.isnan, row)) else max(row)
        exp_sum = 0.0
        for x in row:
            exp_sum += math.exp((x - top) / temperature)
        logprobs.append((row[target] - top) / temperature - math.log(exp_sum))
        total += logprobs[-1]
        best, best_logit = -1, None
        for token, x in enumerate(row):
            logit = -math.inf if math.isnan(x) else x
            if token not in banned and (best < 0 or logit > best_logit):
                best, best_logit = token, logit
        argmax.append(best)
    return {"logprobs": logprobs, "argmax": argmax, "sum": total}


def positions(rows, continuation, temperature=1.0):
    """Each row's entropy, and its target's rank."""
    rows = np.array(rows, float)
    with np.errstate(all="ignore"):
        odds = np.exp((rows - rows.max(axis=1, keepdims=True)) / temperature)
        odds /= odds.sum(axis=1, keepdims=True)
        entropy = -np.where(odds == 0, 0, odds * np.log(odds)).sum(axis=1)
    order = np.argsort(np.where(np.isnan(rows), np.inf, -rows), axis=1, kind="stable")
    return entropy, 1 + (order == np.array(continuation)[:, None]).argmax(axis=1)


def score_pair(folder, prompt, continuation, spans=(), **options):
    rows = forward(folder, [*prompt, *continuation[:-1]], spans)[len(prompt) - 1 :]
    return score(rows, continuation, **options)


def block_mask(length, spans):
    """Who sees whom. `spans` has 0 for a plain token, and its part's number for an isolated one."""
    keys = np.array([*spans, *[0] * length][:length])
    queries = keys[:, None]
    return np.tri(length, dtype=bool) & ((queries == 0) | (queries == keys))


def forward(folder, ids, spans=()):
    config = json.loads((folder / "config.json").read_text())
    weights = {k: v.astype(float) for k, v in load_file(folder / "model.safetensors").items()}
    model = _gpt2 if config["model_type"] == "gpt2" else _llama
    return model(config, weights, list(ids), block_mask(len(ids), spans))


def _attend(q, k, v, mask):
    """Each is [tokens, heads, head size]."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
    scores += np.where(mask, 0, -np.inf)
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return np.concatenate(odds @ v / odds.sum(-1, keepdims=True), axis=1)


def _llama(config, w, ids, mask):
    """Also Mistral and Qwen, which add windows, biases, and norms of queries and keys."""
    ages = np.subtract.outer(range(len(ids)), range(len(ids)))
    windowed = mask & (ages < config.get("sliding_window", np.inf))
    size = config["hidden_size"] // config["num_attention_heads"]
    turn = np.exp(
        1j * np.outer(np.arange(len(ids)), config["rope_theta"] ** -(np.arange(0, size, 2) / size))
    )

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["model.embed_tokens.weight"][ids]
    for index in range(config["num_hidden_layers"]):
        at = f"model.layers.{index}"
        h = norm(x, f"{at}.input_layernorm.weight")
        names = [f"{at}.self_attn.{part}_proj" for part in "qkv"]
        products = (h @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0) for name in names)
        q, k, v = (rows.reshape(len(ids), -1, size) for rows in products)
        if config["model_type"] == "qwen3":
            q, k = (norm(y, f"{at}.self_attn.{n}_norm.weight") for y, n in ((q, "q"), (k, "k")))
        seen = mask if index < config.get("max_window_layers", 0) else windowed
        x = x + _attend(rotate(q), rotate(k), v, seen) @ w[f"{at}.self_attn.o_proj.weight"].T
        h = norm(x, f"{at}.post_attention_layernorm.weight")
        gate, up = (h @ w[f"{at}.mlp.{part}_proj.weight"].T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{at}.mlp.down_proj.weight"].T
    return norm(x, "model.norm.weight") @ w["lm_head.weight"].T


def _gpt2(config, w, ids, mask):
    def norm(x, name):
        spread = np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        return (x - x.mean(-1, keepdims=True)) / spread * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for index in range(config["n_layer"]):
        fused = linear(norm(x, f"h.{index}.ln_1"), f"h.{index}.attn.c_attn")
        q, k, v = fused.reshape(len(ids), 3, config["n_head"], -1).swapaxes(0, 1)
        x = x + linear(_attend(q, k, v, mask), f"h.{index}.attn.c_proj")
        h = linear(norm(x, f"h.{index}.ln_2"), f"h.{index}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, f"h.{index}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def greedy(folder, prompt, count, never=(), bias=None, spans=()):
    """The next ids, each from a fresh pass."""
    ids = list(prompt)
    for _ in range(count):
        row = forward(folder, ids, spans)[-1]
        for token, amount in (bias or {}).items():
            row[token] += amount
        row[list(never)] = -math.inf
        ids.append(int(row.argmax()))
    return ids[len(prompt) :]


def divergence(ours, theirs, targets, temperature=1.0):
    """From two models' rows of logits."""
    a, b = (np.asarray(x, float) / temperature for x in (ours, theirs))
    a, b = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (a, b))
    at = np.arange(len(a)), targets
    return {
        "kl": (np.exp(a) * (a - b)).sum(axis=1),
        "same_top": a.argmax(axis=1) == b.argmax(axis=1),
        "logprobs": a[at],
        "against_logprobs": b[at],
    }
