"""A model and its tokenizer, as transformers loads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from satura.errors import ModelError, UnsupportedError
from satura.llm.sources import Source
from satura.llm.text import Language

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_UNSTATED_CONTEXT = 2048  # for a model whose positions have no limit of their own


def load_language(source: Source) -> Language:
    """It reads no weights, so that a prompt can be refused before they are fetched."""
    with _reading(source, "configuration"):
        config = AutoConfig.from_pretrained(source.name, **_options(source))
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise unsupported(source, config, "it is not a decoder-only language model")
    if getattr(config, "quantization_config", None):
        raise unsupported(source, config, "its weights are quantised already; take the original, and --weights")
    text = config.get_text_config()
    if getattr(text, "is_decoder", None) is False and type(text) in MODEL_FOR_MASKED_LM_MAPPING:
        raise unsupported(source, config, "it is an encoder")
    if other := set(getattr(text, "layer_types", None) or ()) - _ATTENTION:
        raise unsupported(source, config, f"it has layers of the kind {min(other)!r}, which keep other state than keys")
    with _reading(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source.name, **_options(source))
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        described = tokenizer.backend_tokenizer.to_str()
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # Transformers makes one up where files are missing.
        raise ModelError(f"{source.name} has no tokenizer files")
    try:
        generation = GenerationConfig.from_pretrained(source.name, revision=source.revision or "main")
    except OSError:
        generation = GenerationConfig.from_model_config(config)
    ends = tokenizer.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
    return Language(
        described,
        template,
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        () if ends is None else (ends,) if isinstance(ends, int) else tuple(ends),
        text.vocab_size,
        getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", _UNSTATED_CONTEXT),
    )


def load_model(source: Source) -> Any:
    with _reading(source, "weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.name, dtype=torch.float32, output_loading_info=True, **_options(source)
        )
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):  # Transformers would go on with random ones.
        raise ModelError(f"{source.name} lacks {len(missing)} of a language model's weights, such as {missing[0]}")
    return model


def unsupported(source: Source, config: Any, reason: object) -> UnsupportedError:
    return UnsupportedError(f"{source.name} has the unsupported architecture {config.model_type!r}: {reason}")


def _options(source: Source) -> dict[str, Any]:
    return {"revision": source.revision or "main", "trust_remote_code": False}


@contextmanager
def _reading(source: Source, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Transformers raises many kinds for files that it cannot use.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot read the {part} of {source.name}: {cause}") from error
