"""Random checkpoints in the official H-Net's format, and that model as a plain loop over positions, in float64."""

import json
import math
import re

import torch
import torch.nn.functional as F

START_BYTE = 254


def config_of(layout, widths, *, mlp=96, heads=2, rotary=8, window=-1, tied=False, **mamba):
    def by_level(value):
        return value if isinstance(value, list) else [value] * len(widths)

    return {
        "arch_layout": layout,
        "d_model": widths,
        "d_intermediate": by_level(mlp),
        "vocab_size": 256,
        "ssm_cfg": {"chunk_size": 256, "d_conv": 4, "d_state": 8, "expand": 2} | mamba,
        "attn_cfg": {"num_heads": by_level(heads), "rotary_emb_dim": by_level(rotary), "window_size": by_level(window)},
        "tie_embeddings": tied,
    }


def letters(stack):
    return "".join(letter * int(count) for letter, count in re.findall(r"(\D)(\d+)", stack))


def mamba_sizes(config, level):
    values = (config["ssm_cfg"][key] for key in ("d_conv", "d_state", "expand"))
    taps, state, expand = (value[level] if isinstance(value, list) else value for value in values)
    return taps, state, expand * config["d_model"][level]


def shapes(config):
    def stack(name, blocks, level):
        width, (taps, state, inner) = config["d_model"][level], mamba_sizes(config, level)
        hidden, heads = math.ceil(config["d_intermediate"][level] / 128) * 128, inner // 64
        attention = {"Wqkv.weight": (3 * width, width), "out_proj.weight": (width, width)}
        mamba = {
            **dict.fromkeys(("dt_bias", "A_log", "D"), (heads,)),
            "in_proj.weight": (2 * inner + 2 * state + heads, width),
            "conv1d.weight": (inner + 2 * state, 1, taps),
            "conv1d.bias": (inner + 2 * state,),
            "norm.weight": (inner,),
            "out_proj.weight": (width, inner),
        }
        mlp = {"norm2.weight": (width,), "mlp.fc1.weight": (2 * hidden, width), "mlp.fc2.weight": (width, hidden)}
        for number, letter in enumerate(letters(blocks)):
            block = {f"mixer.{key}": shape for key, shape in (attention if letter in "tT" else mamba).items()}
            block |= {"norm1.weight": (width,)} | (mlp if letter.isupper() else {})
            yield from ((f"{name}.layers.{number}.{key}", shape) for key, shape in block.items())
        yield f"{name}.rmsnorm.weight", (width,)

    def stage(name, layout, level):
        width = config["d_model"][level]
        if level and (added := width - config["d_model"][level - 1]):
            yield f"{name}.pad_dimension", (added,)
        if len(layout) == 1:
            yield from stack(f"{name}.main_network", layout[0], level)
            return
        yield from stack(f"{name}.encoder", layout[0], level)
        yield from stage(f"{name}.main_network", layout[1], level + 1)
        yield from stack(f"{name}.decoder", layout[2], level)
        for square in ("routing_module.q_proj_layer", "routing_module.k_proj_layer", "residual_proj"):
            yield f"{name}.{square}.weight", (width, width)
        yield f"{name}.residual_proj.bias", (width,)

    table = (256, config["d_model"][0])
    return {"embeddings.weight": table, **dict(stage("backbone", config["arch_layout"], 0)), "lm_head.weight": table}


def write_checkpoint(folder, config, dtype=torch.float32, name="model"):
    torch.manual_seed(0)
    weights = {
        key: (torch.randn(shape) * shape[-1] ** -0.5 + ("norm" in key)).to(dtype)
        for key, shape in shapes(config).items()
    }
    if config["tie_embeddings"]:
        weights["lm_head.weight"] = weights["embeddings.weight"]
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(weights, folder / f"{name}.pt")
    (folder / "config.json").write_text(json.dumps(config))
    return weights


class Loop:
    """After `bits`, `selected` has each stage's starts among its own inputs, and `inner` its inner level's output."""

    def __init__(self, config, weights, dtype=torch.float64):
        self.config, self.weights = config, {name: tensor.to(dtype) for name, tensor in weights.items()}

    def bits(self, text):
        self.selected, self.inner = [], []
        x = self.weights["embeddings.weight"][[START_BYTE, *text]]
        log_p = self.linear(self.stage("backbone", self.config["arch_layout"], 0, x), "lm_head").log_softmax(1)
        return (-log_p[range(len(text)), list(text)] / math.log(2)).numpy()

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, x, name):
        return x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() * self.weights[f"{name}.weight"]

    def stage(self, name, layout, level, x):
        if (padding := self.weights.get(f"{name}.pad_dimension")) is not None:
            x = torch.cat([x, padding.repeat(len(x), 1)], 1)
        if len(layout) == 1:
            return self.stack(f"{name}.main_network", layout[0], level, x)
        h = self.stack(f"{name}.encoder", layout[0], level, x)
        q, k = (self.linear(h, f"{name}.routing_module.{which}_proj_layer") for which in "qk")
        p = [1.0, *((1 - F.cosine_similarity(q[:-1], k[1:])) / 2).tolist()]
        self.selected.append(selected := [t for t in range(len(h)) if p[t] > 0.5])
        self.inner.insert(0, z := self.stage(f"{name}.main_network", layout[1], level + 1, h[selected]))
        rows, smooth = [], 0
        for t in range(len(h)):
            if t in selected:
                weight = min(p[t], 1 - 1e-4)
                smooth = weight * z[selected.index(t), : h.shape[1]] + (1 - weight) * smooth
            rows.append(smooth)
        x = torch.stack(rows) + self.linear(h, f"{name}.residual_proj")
        return self.stack(f"{name}.decoder", layout[2], level, x)

    def stack(self, name, blocks, level, x):
        for number, letter in enumerate(letters(blocks)):
            at, mixer = f"{name}.layers.{number}", self.attention if letter in "tT" else self.mamba
            x = x + self.linear(mixer(f"{at}.mixer", level, self.norm(x, f"{at}.norm1")), f"{at}.mixer.out_proj")
            if letter.isupper():
                value, gate = self.linear(self.norm(x, f"{at}.norm2"), f"{at}.mlp.fc1").chunk(2, 1)
                x = x + self.linear(value * F.silu(gate), f"{at}.mlp.fc2")
        return self.norm(x, f"{name}.rmsnorm")

    def attention(self, name, level, x):
        heads, turned, window = (values[level] for values in self.config["attn_cfg"].values())
        q, k, v = self.linear(x, f"{name}.Wqkv").view(len(x), 3, heads, -1).unbind(1)
        half, rows = turned // 2, []
        angles = torch.arange(len(x))[:, None, None] * 10_000.0 ** (-2 * torch.arange(half).to(x) / max(turned, 1))
        for y in (q, k):
            pairs = torch.complex(y[..., :half], y[..., half:turned]) * torch.exp(1j * angles)
            y[..., :turned] = torch.cat([pairs.real, pairs.imag], 2)
        for t in range(len(x)):
            seen = slice(0 if window < 0 else max(0, t - window), t + 1)
            shares = ((k[seen] * q[t]).sum(2, keepdim=True) / math.sqrt(q.shape[2])).softmax(0)
            rows.append((shares * v[seen]).sum(0).flatten())
        return torch.stack(rows)

    def mamba(self, name, level, x):
        (taps, size, inner), rows = mamba_sizes(self.config, level), []
        own = {key: self.weights[f"{name}.{key}"] for key in ("conv1d.weight", "conv1d.bias", "dt_bias", "A_log", "D")}
        gate, inputs, steps = self.linear(x, f"{name}.in_proj").split([inner, inner + 2 * size, inner // 64], 1)
        inputs = F.conv1d(
            F.pad(inputs.T, (taps - 1, 0)), own["conv1d.weight"], own["conv1d.bias"], groups=inputs.shape[1]
        )
        state = torch.zeros(inner // 64, 64, size).to(x)
        for row, step in zip(F.silu(inputs.T), F.softplus(steps + own["dt_bias"]), strict=True):
            u, b, c = row.split([inner, size, size])
            u, decay = u.view(-1, 64), (-step * own["A_log"].exp()).exp()
            state = decay[:, None, None] * state + (step[:, None] * u)[..., None] * b
            rows.append((state @ c + own["D"][:, None] * u).flatten())
        return self.norm(torch.stack(rows) * F.silu(gate), f"{name}.norm")
