"""Sorts the generation settings that `published` reads into those that Satura honours and those that it warns of."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, get_type_hints

import msgspec

DEFAULT_TOKENS = 256

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Factor = Annotated[float, msgspec.Meta(gt=0)]
_Tokens = tuple[_Count, ...]
_Phrase = Annotated[_Tokens, msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Honoured:
    """Each field has the name and the meaning that it has in transformers' `GenerationConfig`."""

    eos_token_id: _Tokens = ()
    stop_strings: tuple[Annotated[str, msgspec.Meta(min_length=1)], ...] = ()
    max_length: _Count | None = None
    max_new_tokens: _Count | None = None
    min_length: _Count = 0
    min_new_tokens: _Count | None = None
    sequence_bias: tuple[tuple[_Phrase, float], ...] = ()
    repetition_penalty: _Factor = 1.0
    encoder_repetition_penalty: _Factor = 1.0
    no_repeat_ngram_size: _Count = 0
    encoder_no_repeat_ngram_size: _Count = 0
    bad_words_ids: tuple[_Phrase, ...] = ()
    forced_bos_token_id: _Tokens = ()
    forced_eos_token_id: _Tokens = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: _Tokens = ()
    begin_suppress_tokens: _Tokens = ()


# A file may give one value for these, or a list.
_ONE_OR_MORE = {"eos_token_id", "stop_strings", "forced_bos_token_id", "forced_eos_token_id"}
_SAMPLING = {
    *("do_sample", "temperature"),
    *("top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
}
# These decide how transformers computes one sequence, or what it returns beside it, and never its tokens.
_HARMLESS = {
    *("_from_model_config", "_commit_hash", "transformers_version", "renormalize_logits"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}
# The values that are transformers' defaults, or that give the same tokens as those.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("do_sample", "early_stopping", "token_healing", "is_assistant"), (False,)),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), (0,)),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "guidance_scale", "length_penalty"), (1,)),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), (1,)),
    "top_k": (0, 50),
    "cache_implementation": (
        *("dynamic", "dynamic_full", "static", "sliding_window", "hybrid", "hybrid_chunked", "paged"),
        *("offloaded", "offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
}


@dataclass(frozen=True)
class Settings:
    honoured: Honoured = Honoured()
    ignored: dict[str, str] = field(default_factory=dict)  # by name, each with its value as text

    @staticmethod
    def parse(published: Mapping[str, Any], vocabulary: int) -> "Settings":
        """Whatever is unknown, or has a value that cannot be used, counts as ignored."""
        types, honoured, ignored = get_type_hints(Honoured, include_extras=True), Honoured(), {}
        for name, value in published.items():
            if value is None or name in _HARMLESS or value in _NEUTRAL.get(name, ()):
                continue
            try:
                listed = [value] if name in _ONE_OR_MORE and isinstance(value, int | str) else value
                checked = msgspec.convert(listed, types[name])
                if name.startswith("forced_") and max(checked) >= vocabulary:
                    raise ValueError(name)
            except (KeyError, ValueError, msgspec.ValidationError):
                ignored[name] = repr(value)
            else:
                honoured = replace(honoured, **{name: checked})
        return Settings(honoured, ignored)

    def tokens(self, prompt: int) -> int:
        """How many tokens to generate after a prompt of this length, if the user does not say."""
        limit = self.honoured.max_new_tokens or (self.honoured.max_length or 0) - prompt
        return min(limit, DEFAULT_TOKENS) if limit > 0 else DEFAULT_TOKENS

    def unheeded(self, temperature: float | None, top_p: float | None, **others: float | None) -> list[str]:
        """The ignored settings that would matter under these choices of the user's, each as `name=value`."""
        chosen = {
            name for name, value in {"temperature": temperature, "top_p": top_p, **others}.items() if value is not None
        }
        if temperature == 0 or not (chosen or "do_sample" in self.ignored):
            moot = _SAMPLING  # Transformers would be greedy too, or the user has asked for that.
        else:
            moot = chosen | ({"do_sample"} if chosen else set())
        return [f"{name}={value}" for name, value in sorted(self.ignored.items()) if name not in moot]
