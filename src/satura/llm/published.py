"""Reads a `Source` with transformers: its `Language` for `loading`, and its PyTorch module for `building`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from satura.errors import ModelError, UnsupportedError, first_line
from satura.llm.settings import Settings
from satura.llm.sources import Source
from satura.llm.text import Language

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_UNSTATED_CONTEXT = 2048  # for a model whose positions have no limit of their own
_GENERATION = "generation_config.json"
_SAMPLE = "It isn't  far , Zoë:\n12 km. 東京"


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
    with _reading(source, "generation settings"):
        settings = Settings.parse(_generation(source), text.vocab_size)
    language = Language(
        described,
        template,
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        settings,
        text.vocab_size,
        getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", _UNSTATED_CONTEXT),
        bool(tokenizer.split_special_tokens),
        _cleans_up(tokenizer),
        _markers(tokenizer),
    )
    if _agrees(language, tokenizer):
        return language
    ignored = settings.ignored | {"tokenizer_class": repr(type(tokenizer).__name__)}
    return replace(language, settings=replace(settings, ignored=ignored))


def _generation(source: Source) -> dict[str, Any]:
    """The settings that a model of transformers starts with. Older models have them in config.json."""
    try:
        generation = GenerationConfig.from_pretrained(source.name, revision=source.revision or "main")
    except OSError as error:
        generation = GenerationConfig.from_model_config(json.loads((source.folder / "config.json").read_bytes()))
        written = {_GENERATION: str(error)} if (source.folder / _GENERATION).exists() else {}
    else:
        # Transformers may drop the fields that it does not know, and a warning is to name them.
        written = json.loads((source.folder / _GENERATION).read_bytes())
    return {**written, **generation.to_diff_dict()}


def _cleans_up(tokenizer: Any) -> bool:
    """Recent releases of transformers leave a BPE tokenizer's spaces alone, unless a second setting insists."""
    insists = getattr(tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", True)
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    return bool(tokenizer.clean_up_tokenization_spaces and (insists or not is_bpe))


def _markers(tokenizer: Any) -> dict[str, str]:
    sanitised = tokenizer.get_added_vocab() if getattr(tokenizer, "sanitize_control_tokens", False) else ()
    fill = tokenizer.init_kwargs.get("fill_token")
    return dict.fromkeys(sanitised, "sanitize_control_tokens") | ({str(fill): "fill_token"} if fill else {})


def _agrees(language: Language, tokenizer: Any) -> bool:
    """A tokenizer's class may do more than its tokenizer.json says. One sample shows most of what does."""
    try:
        tokens = tokenizer.encode(_SAMPLE)
    except Exception:  # A vocabulary with no unknown token may not spell the sample.
        return True
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return bool(language.encode(_SAMPLE) == tokens and "".join(language.stream(tokens)) == text)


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
        raise ModelError(f"cannot read the {part} of {source.name}: {first_line(error)}") from error
