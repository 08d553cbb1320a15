"""Whole models for the race. Their weights are random, since there is no network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from gpu_parts import Setting
from gpu_parts.workloads import Shape, torch_device

_VOCABULARY = 2000  # Every model has at least so many tokens.


class _Result(nn.Module):
    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


@dataclass(frozen=True)
class Network:
    kind: str  # a model type of transformers
    settings: dict[str, Any]
    shape: Shape  # of tokens if it has two dims, and otherwise of images
    dtype: torch.dtype

    def make(self, setting: Setting) -> tuple[nn.Module, list[Tensor]]:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.kind, use_cache=False, **self.settings)
        with torch_device(setting):
            model = _Result(transformers.AutoModel.from_config(config)).eval().to(self.dtype)
            is_text = len(self.shape) == 2
            return model, [
                torch.randint(_VOCABULARY, self.shape) if is_text else torch.randn(self.shape).to(self.dtype)
            ]


def networks(setting: Setting) -> dict[str, Network]:
    minilm = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    if not setting.real:
        tiny = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 96, "vocab_size": _VOCABULARY}
        return {"MiniLM": Network("bert", tiny, (2, 9), torch.float32)}
    smollm = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
    smollm |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    return {
        "MiniLM": Network("bert", minilm, (1, 128), torch.float32),
        "BERT": Network("bert", {}, (16, 128), torch.float16),
        "GPT-2": Network("gpt2", {}, (4, 1024), torch.bfloat16),
        "SmolLM2": Network("llama", smollm, (1, 256), torch.bfloat16),
        "ViT": Network("vit", {}, (8, 3, 224, 224), torch.float16),
        "ResNet-50": Network("resnet", {}, (16, 3, 224, 224), torch.float16),
        "ResNet-50, float32": Network("resnet", {}, (16, 3, 224, 224), torch.float32),
    }
