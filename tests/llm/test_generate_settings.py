"""The settings in a model's generation and tokenizer files, against transformers reading the same files."""

import json
import shutil

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from tiny_models import END, byte_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from satura.cli import main
from satura.llm import model_cache, published, sources
from satura.llm.compiled import Task
from satura.llm.loading import Model
from satura.llm.settings import Settings

PROMPT = "abcabc ab"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A folder, its plans, and the tokens that it gives with no settings."""
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_models.save(folder, "llama", num_hidden_layers=1, tie_word_embeddings=True)
    plain = tiny_models.greedy(model, byte_tokenizer().encode(PROMPT), 24)
    loaded = Model(str(folder), budget=0)
    tasks = [Task(name, "f32") for name in ("step", "prompt")]
    return folder, ({task: loaded.phase(task) for task in tasks}, loaded.weights(tasks[0])), plain


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    """A copy to change. No setting changes the weights, so the original's plans stand for its own."""
    phases, weights = original[1]
    monkeypatch.setattr(Model, "phase", lambda _, task: phases[task])
    monkeypatch.setattr(
        Model, "weights", lambda model, _: model_cache.keep_weights(model._label, model.language, list) and weights
    )
    return shutil.copytree(original[0], tmp_path / "model")


def amend(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def reference(folder, prompt=PROMPT, **limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    given = torch.tensor([tokenizer.encode(prompt)])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    full = model.generate(given, attention_mask=torch.ones_like(given), do_sample=False, tokenizer=tokenizer, **limit)
    return full[0, given.shape[1] :].tolist()


def run(capsys, folder, *flags, prompt=PROMPT):
    """The result, and the warnings."""
    capsys.readouterr()
    assert main(["generate", str(folder), "--prompt", prompt, "--raw", "--json", *map(str, flags)]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), [line for line in printed.err.splitlines() if line.startswith("satura: warning")]


def first_letters(tokens):
    texts = (byte_tokenizer().decode([token]) for token in tokens)
    return next(text for text in texts if text.isascii())


# Each is made from the plain tokens, so that it changes them.
CHANGES = {
    "repetition": lambda plain: {"repetition_penalty": 3.0},
    "prompt's repetition": lambda plain: {"encoder_repetition_penalty": 4.0},
    "unigrams": lambda plain: {"no_repeat_ngram_size": 1, "sequence_bias": [[[7], 50.0]]},
    "trigrams": lambda plain: {"no_repeat_ngram_size": 3, "encoder_repetition_penalty": 40.0},
    "prompt's bigrams": lambda plain: {"encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 40.0},
    "bad words": lambda plain: {"bad_words_ids": [plain[2:4], [plain[9]], [END]]},
    "bad end": lambda plain: {"bad_words_ids": [[plain[3]], [1, 2]], "eos_token_id": plain[3]},
    "bias, then penalty": lambda plain: {
        "sequence_bias": [[[plain[1], 9], 12.0], [[4], 6.0]],
        "repetition_penalty": 2.0,
    },
    "several ends": lambda plain: {"eos_token_id": [END, plain[5]]},
    "least new": lambda plain: {"eos_token_id": plain[1], "min_new_tokens": 2, "min_length": 1},
    "least length": lambda plain: {"eos_token_id": plain[1], "min_length": len(PROMPT) + 2},
    "just long enough": lambda plain: {"eos_token_id": plain[1], "min_new_tokens": 1, "min_length": 30},
    "no end": lambda plain: {"eos_token_id": None, "sequence_bias": [[[plain[1], END], 50.0]]},
    "forced end": lambda plain: {"forced_eos_token_id": [END, 3]},
    "decay": lambda plain: {"exponential_decay_length_penalty": [3, 1.6], "remove_invalid_values": True},
    "suppressed": lambda plain: {"suppress_tokens": [plain[2], 10_000]},
    "suppressed at first": lambda plain: {"begin_suppress_tokens": plain[:3]},
    "stop string": lambda plain: {"stop_strings": first_letters(plain)},
    "stop across the prompt": lambda plain: {"stop_strings": ["zz", "ab!"], "sequence_bias": [[[0], 50.0]]},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_gives_the_tokens_of_transformers(folder, original, capsys, name):
    amend(folder / "generation_config.json", **CHANGES[name](original[2]))
    wanted = reference(folder, max_new_tokens=24)
    assert wanted != original[2]
    for _ in ("cold", "from the cache"):
        found, warnings = run(capsys, folder, "--tokens", 24)
        assert (found["token_ids"], warnings) == (wanted, [])
    assert found["stop"] == "end" or len(wanted) == 24


def test_a_forced_first_token_delays_the_beginning(folder, capsys):
    amend(folder / "generation_config.json", forced_bos_token_id=5)
    free = reference(folder, "a", max_new_tokens=4)
    amend(folder / "generation_config.json", begin_suppress_tokens=free[:2])
    assert (
        run(capsys, folder, "--tokens", 4, prompt="a")[0]["token_ids"]
        == reference(folder, "a", max_new_tokens=4)
        != free
    )


@pytest.mark.parametrize("limit", [{"max_new_tokens": 5, "max_length": 11}, {"max_length": len(PROMPT) + 5}])
def test_the_models_limit_holds_unless_a_flag_sets_another(folder, capsys, limit):
    amend(folder / "generation_config.json", **limit)
    assert run(capsys, folder)[0]["token_ids"] == reference(folder)
    assert len(run(capsys, folder, "--tokens", 7)[0]["token_ids"]) == 7


@pytest.mark.parametrize("has_own_file", [False, True])
def test_config_json_counts_if_there_is_no_generation_config(folder, original, capsys, has_own_file):
    amend(folder / "config.json", suppress_tokens=original[2][:1], repetition_penalty=2.0)
    if not has_own_file:
        (folder / "generation_config.json").unlink()
    wanted = reference(folder, max_new_tokens=24)
    assert (wanted == original[2]) == has_own_file
    found, warnings = run(capsys, folder, "--tokens", 24)
    assert (found["token_ids"], warnings) == (wanted, [])


def test_what_is_not_honoured_is_named_at_every_start(folder, original, capsys):
    odd = {
        "num_beams": 3,
        "guidance_scale": 2.0,
        "novel_penalty": 7,
        "repetition_penalty": -1.0,
        "forced_eos_token_id": 999,
    }
    amend(folder / "generation_config.json", **odd, use_cache=False, length_penalty=1.0)
    for _ in ("cold", "from the cache"):
        found, (warning,) = run(capsys, folder, "--tokens", 24)
        assert found["token_ids"] == original[2]
        assert set(warning.rpartition(": ")[2].split(", ")) == {f"{name}={value}" for name, value in odd.items()}


def test_a_generation_config_that_is_no_json_is_named(folder, capsys):
    (folder / "generation_config.json").write_text("{")
    assert "generation_config.json" in run(capsys, folder, "--tokens", 1)[1][0]


def test_sampling_settings_are_named_when_they_would_count():
    asked = Settings.parse({"do_sample": True, "temperature": 0.7, "top_k": 20}, 10)
    assert asked.unheeded(None, None) == ["do_sample=True", "temperature=0.7", "top_k=20"]
    assert asked.unheeded(0, None) == []
    assert asked.unheeded(0.5, None) == ["top_k=20"]
    idle = Settings.parse({"top_k": 20}, 10)
    assert (idle.unheeded(None, None), idle.unheeded(None, 0.9)) == ([], ["top_k=20"])


def test_the_defaults_of_transformers_draw_no_warning():
    defaults = (
        transformers.GenerationConfig().to_dict() | transformers.GenerationConfig._get_default_generation_params()
    )
    assert Settings.parse(defaults, 10).ignored == {}


WORDS = [
    "▁",
    "▁red",
    "▁n",
    "▁'",
    "▁.",
    "▁,",
    "'",
    "t",
    "s",
    "ve",
    "n't",
    "fox",
    "abcdef",
]  # Transformers needs the last.


def sentencepiece(**settings):
    """Words carry the space before them, and the rest is spelled in bytes."""
    vocabulary = ["<unk>", "</s>", *WORDS, *(f"<0x{byte:02X}>" for byte in "\né東".encode())]
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in vocabulary], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1, content=" ")]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", **settings)


def languages(folder, tokenizer):
    """Satura's reading of a tokenizer's files, and transformers'."""
    tokenizer.save_pretrained(folder)
    return published.load_language(sources.find(str(folder))), transformers.AutoTokenizer.from_pretrained(folder)


TOKENIZERS = {
    "bytes": byte_tokenizer,
    "pieces": sentencepiece,
    "cleaned up": lambda: sentencepiece(clean_up_tokenization_spaces=True),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("prompt", ["red fox", "red 東", "red\n</s>", "</s>"])
def test_streamed_text_is_what_the_tokens_add_to_the_prompt(folder, kind, prompt):
    language, tokenizer = languages(folder, TOKENIZERS[kind]())
    given = tokenizer.encode(prompt)
    start = len(tokenizer.decode(given, skip_special_tokens=True))
    for tokens in np.random.default_rng(0).integers(len(tokenizer), size=(300, 12)).tolist():
        full = tokenizer.decode(given + tokens, skip_special_tokens=True)
        assert "".join(language.stream(tokens, given)) == full[start:]


@pytest.mark.parametrize("stop", [" red", "é", "東", "t s", "ts", "</s>", "\n", "ox re"])
def test_a_stop_string_ends_where_it_does_in_transformers(folder, stop):
    amend(folder / "generation_config.json", stop_strings=[stop])
    language, tokenizer = languages(folder, sentencepiece())
    criterion = transformers.StopStringCriteria(tokenizer, [stop])
    tokens = tokenizer.encode("fox red é東\nt s fox red</s>ts é")
    wanted = [bool(criterion(torch.tensor([tokens[:end]]), None)) for end in range(3, len(tokens) + 1)]
    assert any(wanted)
    assert [language.has_stopped(tokens[:end]) for end in range(3, len(tokens) + 1)] == wanted


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"add_bos_token": True, "bos_token": "<end>"},
        {"add_eos_token": True},
        {"add_prefix_space": True, "tokenizer_class": "GPT2Tokenizer"},
        {"clean_up_tokenization_spaces": True},
        {
            "clean_up_tokenization_spaces": True,
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
        },
        {"extra_special_tokens": {"image_token": "<i>"}, "model_max_length": 3},
    ],
    ids=lambda settings: list(settings)[-1][:30],
)
def test_a_tokenizers_setting_gives_the_tokens_and_text_of_transformers(folder, settings):
    amend(folder / "tokenizer_config.json", **settings)
    amend(folder / "config.json", vocab_size=300)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ image_token }}{{ messages[0].content }}")
    language = published.load_language(sources.find(str(folder)))
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(folder), "so , it <end> is n't ."
    tokens, turn = tokenizer.encode(text), [{"role": "user", "content": text}]
    assert language.prompt(text, raw=True) == tokens
    assert (
        language.prompt(text, raw=False) == tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    )
    assert "".join(language.stream(tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)
    assert not language.settings.ignored


def test_what_a_tokenizer_does_beyond_its_file_is_named(folder, capsys, monkeypatch):
    amend(folder / "tokenizer_config.json", sanitize_control_tokens=True)
    assert run(capsys, folder, "--tokens", 1)[1] == []
    assert "sanitize_control_tokens" in run(capsys, folder, "--tokens", 1, prompt="a<end>")[1][0]
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "decode", lambda *_, **__: "its own text")
    assert "tokenizer_class" in published.load_language(sources.find(str(folder))).settings.ignored
