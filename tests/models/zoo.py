"""Small models of several families, with equal widths so that they share kernels."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

HIDDEN, VOCABULARY = 128, 264
COMMON = {
    "hidden_size": HIDDEN, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY,
    "max_position_embeddings": 256, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GPT2 = {
    "n_embd": HIDDEN, "n_layer": 2, "n_head": 4, "vocab_size": VOCABULARY, "bos_token_id": 1,
    "eos_token_id": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0,
}  # fmt: skip
FAMILIES = {
    "llama": (hf.LlamaConfig, COMMON),
    "qwen2": (hf.Qwen2Config, COMMON),
    "qwen3": (hf.Qwen3Config, COMMON | {"head_dim": 32}),
    "gemma2": (hf.Gemma2Config, COMMON | {"head_dim": 32, "sliding_window": 16}),
    "phi3": (hf.Phi3Config, COMMON | {"partial_rotary_factor": 0.5}),
    "gpt2": (hf.GPT2Config, GPT2),
}
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16, "meta": torch.bfloat16}


def language_model(family="llama", device="cpu", dtype=None, **changes):
    kind, settings = FAMILIES[family]
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(
            kind(**{"use_cache": False} | settings | changes)
        )
    return shaken(model).to(dtype or DTYPES[device]).train()


def shaken(model):
    """Move gains and biases off 1 and 0, where leaving one out would not show."""
    with torch.no_grad():
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector += 0.1 * torch.randn_like(vector)
    return model


def batch(device="cpu", shape=(2, 37)):
    ids = torch.randint(3, VOCABULARY, shape).to(device)
    return {"input_ids": ids, "labels": ids.clone()}


def loss(output):
    return output.loss


def loss_and_logits(output):
    return output.loss, output.logits.detach()


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.drop = nn.Dropout(dropout)
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, 256), nn.GELU(), nn.Linear(256, HIDDEN))

    def forward(self, x):
        b, t, c = x.size()
        parts = self.qkv(self.norm_1(x)).split(c, dim=2)
        q, k, v = (part.view(b, t, 4, c // 4).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.out(y.transpose(1, 2).contiguous().view(b, t, c)))
        return x + self.drop(self.mlp(self.norm_2(x)))


class PlainGPT(nn.Module):
    """A GPT in plain PyTorch, with a tied head."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, HIDDEN), nn.Embedding(64, HIDDEN)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))
        self.norm, self.head = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, input_ids, labels):
        places = torch.arange(input_ids.size(1), device=input_ids.device)
        logits = self.head(self.norm(self.blocks(self.tokens(input_ids) + self.places(places))))
        flat = logits.view(-1, logits.size(-1))
        return logits, F.cross_entropy(flat, labels.view(-1), ignore_index=-1)
