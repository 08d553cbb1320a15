"""Reads a `Source` with transformers: its `Language` for `loading`, and its module and weights for `building`."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from satura.compiler import arrays
from satura.errors import ModelError, UnsupportedError, first_line
from satura.ir.dtypes import Array
from satura.llm import gguf_files, rotary
from satura.llm.settings import Settings
from satura.llm.sources import Source
from satura.llm.text import Language
from satura.llm.weights import Published

_UNSTATED_CONTEXT = 2048  # for attention whose positions have no limit of their own
_RECURRENT_CONTEXT = 1 << 20  # for a model with no attention, whose memory does not grow
_SPREAD = 0.05  # of the numbers that stand in for weights
_GENERATION = "generation_config.json"
_SAMPLE = "It isn't  far , Zoë:\n12 km. 東京"


def load_config(source: Source) -> Any:
    with _reading(source, "configuration"):
        config = AutoConfig.from_pretrained(source.location, **_options(source))
        return gguf_files.completed(config, source.file) if source.file else config


def load_language(source: Source) -> Language:
    """It reads no weights, so that a prompt can be refused before they are fetched."""
    config = load_config(source)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise unsupported(source, config, "it is not a decoder-only language model")
    if getattr(config, "quantization_config", None):
        raise unsupported(source, config, "its weights are quantised already; take the original, and --weights")
    text = config.get_text_config()
    if getattr(text, "is_decoder", None) is False and type(text) in MODEL_FOR_MASKED_LM_MAPPING:
        raise unsupported(source, config, "it is an encoder")
    with _reading(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source.location, **_options(source))
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        described = tokenizer.backend_tokenizer.to_str()
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # Transformers makes one up where files are missing.
        raise ModelError(f"{source.name} has no tokenizer files")
    with _reading(source, "generation settings"):
        settings = Settings.parse(
            gguf_files.generation(source.file) if source.file else _generation(source), text.vocab_size
        )
    language = Language(
        described,
        template,
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        settings,
        text.vocab_size,
        _context(text),
        bool(tokenizer.split_special_tokens),
        _cleans_up(tokenizer),
        _markers(tokenizer),
        rotary.rescaling(text),
    )
    if _agrees(language, tokenizer):
        return language
    ignored = settings.ignored | {"tokenizer_class": repr(type(tokenizer).__name__)}
    return replace(language, settings=replace(settings, ignored=ignored))


def _context(config: Any) -> int:
    unstated = _UNSTATED_CONTEXT if hasattr(config, "num_attention_heads") else _RECURRENT_CONTEXT
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", unstated)
    return rotary.context(config, stated)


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


def skeleton(source: Source, config: Any) -> Any:
    """The model in float32, to be traced. Its parameters are views of one block of noise, so it takes little memory."""
    model = _without_weights(config)
    sizes = [x.numel() for x in model.parameters()]
    noise = torch.empty(max(sizes) + len(sizes))
    period = torch.randn(1 << 16 | 1, generator=torch.Generator().manual_seed(0)) * _SPREAD
    for piece in torch.split(noise, len(period)):
        piece.copy_(period[: len(piece)])
    for at, (name, old) in enumerate(list(model.named_parameters(remove_duplicate=False))):
        new = noise[at % len(sizes) :][: old.numel()].view(old.shape)
        owner, _, own = name.rpartition(".")
        # A vector is most often a norm's scale, which must let its input through for a check to see anything.
        setattr(model.get_submodule(owner), own, torch.nn.Parameter(new + 1 if old.ndim < 2 else new, False))
    if source.file:
        gguf_files.rescale(model, source.file)
    return model


def _without_weights(config: Any) -> Any:
    def emptied(_: Any, __: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    with register_module_parameter_registration_hook(emptied):
        # In this form a token's experts are a gather of their matrices, with no loop in Python.
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, experts_implementation="batched_mm"
        )  # type: ignore[no-untyped-call]
    return model.eval()


def load_weights(source: Source, config: Any) -> tuple[dict[str, Published], Any]:
    """By their names in the model's `state_dict`, in the types that they are published in.

    With them comes a module that runs on them, unless they are those of a GGUF file.
    """
    model = None
    with _reading(source, "weights"):
        if source.file:
            weights, missing = gguf_files.weights(source.file, _without_weights(config))
        else:
            model, weights, missing = _checkpoint(source)
    if missing:  # Transformers would go on with random ones.
        raise ModelError(f"{source.name} lacks {len(missing)} of a language model's weights, such as {min(missing)}")
    return weights, model


def _checkpoint(source: Source) -> tuple[Any, dict[str, Published], set[str]]:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        source.name, dtype="auto", output_loading_info=True, **_options(source)
    )
    model, loading = loaded
    tensors = model.state_dict()
    # Transformers has rounded to the configuration's type whatever the files have in float32, as they often do norms.
    for path in source.folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in set(file.keys()) & {name for name, x in tensors.items() if x.element_size() < 4}:
                if (stored := file.get_slice(name)).get_dtype() == "F32" and stored.get_shape() == [
                    *tensors[name].shape
                ]:
                    old, new = tensors[name].data_ptr(), file.get_tensor(name)
                    tensors |= {each: new for each, x in tensors.items() if x.data_ptr() == old}
    distinct = {
        (x.data_ptr(), x.shape): Published(tuple(x.shape), partial(_array, x), kind=str(x.dtype))
        for x in tensors.values()
    }
    return model, {name: distinct[x.data_ptr(), x.shape] for name, x in tensors.items()}, set(loading["missing_keys"])


def _array(tensor: torch.Tensor) -> Array:
    return arrays.to_numpy(tensor, 0)


def unsupported(source: Source, config: Any, reason: object) -> UnsupportedError:
    return UnsupportedError(f"{source.name} has the unsupported architecture {config.model_type!r}: {reason}")


def _options(source: Source) -> dict[str, Any]:
    version = {"gguf_file": source.file.name} if source.file else {"revision": source.revision or "main"}
    return version | {"trust_remote_code": False}


@contextmanager
def _reading(source: Source, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Transformers raises many kinds for files that it cannot use.
        raise ModelError(f"cannot read the {part} of {source.name}: {first_line(error)}") from error
