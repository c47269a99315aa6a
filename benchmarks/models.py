"""The models that pipelines are timed on, each with a batch and a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LAYERS = 8
VOCABULARY = 2048


@dataclass
class Workload:
    layers: list[nn.Module]
    """The model as a row of `LAYERS` layers, which is how the peers need it."""
    x: Tensor
    y: Tensor
    microbatches: int
    loss_fn: Callable[[Tensor, Tensor], Tensor] = F.mse_loss
    whole: nn.Module | None = None
    """The unmodified model, with a loss of its own, if it is more than that row."""


def small() -> Workload:
    layers: list[nn.Module] = [nn.Linear(64, 64) for _ in range(LAYERS)]
    return Workload(layers, *torch.randn(2, 128, 64), microbatches=16)


def cheap() -> Workload:
    layers: list[nn.Module] = [nn.LayerNorm(1024) for _ in range(LAYERS)]
    return Workload(layers, *torch.randn(2, 8 * 512, 1024), microbatches=8)


def transformer(width: int = 256, length: int = 128) -> Workload:
    layers: list[nn.Module] = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(LAYERS)
    ]
    return Workload(layers, *torch.randn(2, 8, length, width), microbatches=4)


class _GptBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )

    def forward(self, x: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        out: Tensor = self.block(x, mask, is_causal=True)
        return out


def gpt(device: str, width: int = 1024, length: int = 512) -> Workload:
    """In bf16. The embedding is part of the first layer, and the head of the last."""
    layers: list[nn.Module] = [_GptBlock(width) for _ in range(LAYERS)]
    layers[0] = nn.Sequential(nn.Embedding(VOCABULARY, width), layers[0])
    layers[-1] = nn.Sequential(layers[-1], nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
    x, y = torch.randint(VOCABULARY, (2, 32, length)).to(device)
    return Workload([each.to(device, torch.bfloat16) for each in layers], x, y, 8, _token_loss)


def _token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class _LlamaLayer(nn.Module):
    """One block, with the embedding before the first and the head after the last."""

    def __init__(self, llama: Any, number: int) -> None:
        super().__init__()
        body = llama.model
        self.before = body.embed_tokens if number == 0 else nn.Identity()
        self.rotary, self.block = body.rotary_emb, body.layers[number]
        self.after = nn.Sequential(*((body.norm, llama.lm_head) if number == LAYERS - 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        return self.after(self.block(x, position_embeddings=angles))


def llama(length: int = 128) -> Workload:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(VOCABULARY, (8, length))
    layers: list[nn.Module] = [_LlamaLayer(model, number) for number in range(LAYERS)]
    return Workload(layers, ids, ids, 4, _token_loss, model)
