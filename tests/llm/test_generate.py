"""`satura generate` on one small model, against transformers."""

import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from tiny_models import END, byte_tokenizer, generated, greedy

import satura
from satura.cli import main
from satura.errors import ModelError, SaturaError
from satura.llm import model_cache
from satura.llm.decoder import Decoder
from satura.llm.loading import Model
from satura.llm.sampling import Sampler
from satura.llm.settings import Settings
from satura.llm.text import Language


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder, its model, and a cache that holds it compiled."""
    folder, shared = tmp_path_factory.mktemp("llama"), tmp_path_factory.mktemp("cache")
    model = tiny_models.save(folder, "llama", num_hidden_layers=1, tie_word_embeddings=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SATURA_CACHE", str(shared))
        satura.LanguageModel(folder, budget=0)
    return folder, model, shared


@pytest.fixture
def folder(published, cache):
    shutil.copytree(published[2], cache, dirs_exist_ok=True)
    return published[0]


@pytest.fixture
def model(published):
    return published[1]


def failure(capsys, *arguments):
    capsys.readouterr()
    assert main(["generate", *map(str, arguments)]) == 1
    printed = capsys.readouterr()
    assert not printed.out
    return printed.err.splitlines()[-1]


@pytest.mark.parametrize("prompt", ["a", " ", "Zürich, 東京 🙂", "{{ 7 * 7 }} and more words"])
def test_greedy_tokens_are_those_of_transformers(folder, model, capsys, prompt):
    tokenizer = byte_tokenizer()
    wanted = greedy(model, tokenizer.encode(prompt), 20)
    found = generated(capsys, folder, prompt, "--raw", "--tokens", 20)
    assert found["token_ids"] == wanted
    assert found["text"] == tokenizer.decode(wanted, skip_special_tokens=True)
    assert found["tokens_per_second"] > 0


def test_each_steps_logits_are_those_of_a_full_pass(folder, model):
    tokens = np.random.default_rng(0).integers(END, size=96).tolist()
    with torch.no_grad():
        wanted = model(torch.tensor([tokens])).logits[0].numpy()
    decoder = Decoder(Model(str(folder)))
    decoder.prepare(1, 96)
    for length in (17, 1, 2, 40):
        decoder.start(tokens[::-1])  # A sequence must see nothing of the one before it.
        found = [decoder.start(tokens[:length])[0], *map(decoder.advance, tokens[length:])]
        np.testing.assert_allclose(found, wanted[length - 1 :], atol=2e-4)
    with pytest.raises(IndexError, match="capacity of 96"):
        decoder.advance(0)


def test_the_prompt_goes_through_the_chat_template(folder, model, capsys):
    turn = [{"role": "user", "content": "{{ x }}"}]
    tokens = byte_tokenizer().apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    found = generated(capsys, folder, "{{ x }}", "--tokens", 8)
    assert (found["prompt_tokens"], found["token_ids"]) == (len(tokens), greedy(model, tokens, 8))


def test_text_is_streamed_and_the_prompt_may_be_piped(folder, capsys, monkeypatch):
    wanted = generated(capsys, folder, "héllo", "--raw", "--tokens", 30)["text"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("héllo".encode("utf-8-sig"))))
    assert main(["generate", str(folder), "--raw", "--tokens", "30"]) == 0
    assert capsys.readouterr().out == wanted + "\n"


def test_it_stops_at_an_end_token_and_at_a_full_context(folder, capsys, monkeypatch):
    choices = iter([5, 6, END, 7])
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "__call__", lambda *_: next(choices))
        found = generated(capsys, folder, "x", "--raw")
    assert (found["stop"], found["token_ids"]) == ("end", [5, 6, END])
    found = generated(capsys, folder, "x" * 95, "--raw")
    assert (found["stop"], len(found["token_ids"])) == ("context", 2)


def test_a_seed_repeats_the_draws(folder, capsys):
    first, again, other = (
        generated(capsys, folder, "x", "--raw", "--tokens", 20, "--top-p", 0.9, "--seed", seed) for seed in (1, 1, 2)
    )
    assert first["token_ids"] == again["token_ids"] != other["token_ids"]


def test_a_warm_start_imports_no_framework_and_no_search(folder, capsys):
    script = "import sys; from satura.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    flags = ["generate", folder, "--prompt", "hi", "--raw", "--tokens", "4", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True, check=True)
    assert {"torch", "transformers", "egglog", "ml_dtypes"}.isdisjoint(done.stderr.split())
    assert json.loads(done.stdout)["token_ids"] == generated(capsys, folder, "hi", "--raw", "--tokens", 4)["token_ids"]


def test_explain_shows_the_step(folder, capsys):
    assert main(["generate", str(folder), "--explain"]) == 0
    assert "f32[2, 32*s1 + 32*s2, 16]" in capsys.readouterr().out


def test_the_cache_command_lists_and_clears_models(folder, capsys):
    assert main(["cache"]) == 0
    assert f"{folder}, f32, cpu" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert not model_cache.listing()


class RebuiltError(Exception):
    pass


@pytest.fixture
def no_building(monkeypatch):
    def build(*_):
        raise RebuiltError

    monkeypatch.setattr("satura.llm.building.Builder", build)


@pytest.mark.usefixtures("no_building")
@pytest.mark.parametrize(("kind", "share"), [("zip", 0.001), ("zip", 0.5), ("zip", 0.9), ("plan", 0.5)])
def test_a_damaged_file_is_not_used(folder, cache, kind, share):
    path = min(cache.rglob(f"*.{kind}"))
    data = bytearray(path.read_bytes())
    data[int(share * len(data))] ^= 1
    path.write_bytes(data)
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(RebuiltError):
        satura.LanguageModel(folder)


@pytest.mark.usefixtures("no_building")
def test_another_format_a_longer_search_or_a_changed_file_compiles_again(folder, monkeypatch):
    satura.LanguageModel(folder)
    for options in ({"weights": "int8"}, {"cache": "f16"}, {"budget": 1}):
        with pytest.raises(RebuiltError):
            satura.LanguageModel(folder, **options)
    note = folder / "chat_template.jinja.new"
    note.touch()
    try:
        with pytest.raises(RebuiltError):
            satura.LanguageModel(folder)
    finally:
        note.unlink()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "x" * 97, "--raw"], "the prompt has 97 tokens, and the model's context holds 96"),
        (["--prompt", os.fsdecode(b"caf\xe9")], "not UTF-8"),
        (["--prompt", "x", "--tokens", 0], "--tokens must be"),
        (["--prompt", "x", "--temperature", "nan"], "--temperature must be"),
        (["--prompt", "x", "--top-p", 0], "--top-p must be"),
        (["--prompt", "x", "--top-k", -1], "--top-k must be"),
        (["--prompt", "x", "--min-p", 2], "--min-p must be"),
        (["--prompt", "x", "--repetition-penalty", 0], "--repetition-penalty must be"),
        (["--prompt", "x", "--stop", ""], "--stop must be"),
        (["--prompt", "x", "--raw", "--system", "y"], "no system prompt"),
        (["--prompt", "x", "--seed", -1], "--seed must be"),
        (["--prompt", "x", "--budget", -1], "budget must be"),
        (["--prompt", "x", "--device", "tpu"], "unknown device 'tpu'"),
    ],
)
def test_bad_input_is_named(folder, capsys, flags, message):
    assert message in failure(capsys, folder, *flags)


def test_what_is_no_model_is_named(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("nobody/nothing", tmp_path / "absent"):
        assert f"model '{name}' was not found" in failure(capsys, name, "--prompt", "x")
    assert "is no GGUF file" in failure(capsys, folder / "config.json", "--prompt", "x")
    assert "has no config.json" in failure(capsys, tmp_path, "--prompt", "x")
    (tmp_path / "config.json").write_text("{")
    assert "is not a model's configuration" in failure(capsys, tmp_path, "--prompt", "x")
    transformers.T5Config().save_pretrained(tmp_path)
    assert "unsupported architecture 't5'" in failure(capsys, tmp_path, "--prompt", "x")
    shutil.copy(folder / "config.json", tmp_path)
    assert "tokenizer" in failure(capsys, tmp_path, "--prompt", "x")
    byte_tokenizer().save_pretrained(tmp_path)
    assert "cannot read the weights" in failure(capsys, tmp_path, "--prompt", "x")
    shutil.copy(folder / "model.safetensors", tmp_path)
    transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2).save_pretrained(tmp_path)
    assert "lacks 9 of a language model's weights" in failure(capsys, tmp_path, "--prompt", "x")


def test_a_second_turn_reads_only_its_new_tokens(folder, model):
    chat, tokenizer = satura.LanguageModel(folder), byte_tokenizer()
    messages, read = [{"role": "system", "content": "s"}, {"role": "user", "content": "hi"}], []
    for _ in range(2):
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = chat.generate(messages, tokens=6)
        assert answer.token_ids == greedy(model, tokens, 6)
        assert answer.cached_tokens == len(os.path.commonprefix([read, tokens]))  # noqa: RUF071
        messages += [{"role": "assistant", "content": answer.text}, {"role": "user", "content": "so?"}]
        read = tokens + answer.token_ids[:-1]
    assert answer.cached_tokens > 25
    assert chat.generate("hi", 6, system="s").token_ids == chat.generate(messages[:2], 6).token_ids


def test_streams_that_take_turns_or_are_dropped_disturb_nothing(folder):
    chat = satura.LanguageModel(folder)
    wanted = [chat.generate(prompt, 30).text for prompt in ("one", "other")]
    next(chat.stream("one", 30))
    pieces = itertools.zip_longest(chat.stream("one", 30), chat.stream("other", 30), fillvalue="")
    assert ["".join(each) for each in zip(*pieces, strict=True)] == wanted


def test_a_batch_gives_each_prompt_its_own_answer(folder, model, monkeypatch):
    monkeypatch.setattr("satura.llm.language_model._MOST_ROWS", 3)
    chat, tokenizer = satura.LanguageModel(folder, budget=0), byte_tokenizer()
    prompts = ["a", "x" * 90, "the same start, one", "the same start, two", "y" * 96, "z" * 33]
    for prompt, answer in zip(prompts, chat.generate_all(prompts, 20, raw=True), strict=True):
        tokens = tokenizer.encode(prompt)
        assert answer.token_ids == greedy(model, tokens, min(20, 97 - len(tokens)))
    drawn = chat.generate_all(prompts, 20, raw=True, top_k=5, seed=1, stop="e")
    assert [x.text for x in drawn] == [chat.generate(x, 20, raw=True, top_k=5, seed=1, stop="e").text for x in prompts]
    assert chat.generate_all([]) == []


def test_a_stop_string_ends_the_text_before_it(folder):
    chat = satura.LanguageModel(folder)
    whole = chat.generate("héllo", 60, raw=True).text
    stop = whole[9:12]
    answer = chat.generate("héllo", 60, raw=True, stop=[stop, "never"])
    assert (answer.text, answer.stop) == (whole.partition(stop)[0], "end")
    assert "".join(chat.stream("héllo", 60, raw=True, stop=stop)) == answer.text
    assert chat.generate("héllo", 60, raw=True, stop=whole[-1] + "never").text == whole


def test_a_repetition_penalty_is_that_of_transformers(folder, model):
    given = torch.tensor([byte_tokenizer().encode("abab")])
    wanted = model.generate(given, max_new_tokens=20, do_sample=False, repetition_penalty=3.0)[0, 4:].tolist()
    found = satura.LanguageModel(folder).generate("abab", 20, raw=True, repetition_penalty=3)
    assert found.token_ids == wanted != greedy(model, given[0].tolist(), 20)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "the prompt is empty"),
        (None, {}, "a text or a list of messages"),
        (["hi"], {}, "message 1 is no dict"),
        ([{"role": "user"}], {}, "message 1 has no text"),
        ([{"role": "system", "content": "a"}], {"system": "b"}, "begin with a system prompt"),
        ("x", {"max_tokens": 3}, "unknown option 'max_tokens'"),
        ("x", {"tokens": 2.5}, "tokens must be a whole number"),
    ],
)
def test_a_bad_call_is_named_before_anything_is_streamed(folder, prompt, options, message):
    with pytest.raises(SaturaError, match=message):
        satura.LanguageModel(folder, lazy=True).stream(prompt, **options)


def chatted(capsys, monkeypatch, folder, lines, *flags):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    assert main(["chat", str(folder), "--json", *map(str, flags)]) == 0
    printed = capsys.readouterr()
    return [json.loads(line) for line in printed.out.splitlines()], printed.err


def test_a_chat_keeps_its_history_until_the_context_is_full(folder, capsys, monkeypatch):
    lines = b"hi\r\n\n" + b"x" * 99 + b"\ncaf\xe9\nso?\nand then?\n"
    (first, second, third), errors = chatted(capsys, monkeypatch, folder, lines, "--tokens", 3, "--system", "s")
    turns = [("system", "s"), ("user", "hi"), ("assistant", first["text"]), ("user", "so?")]
    wanted = satura.LanguageModel(folder).generate([{"role": x, "content": y} for x, y in turns], 3)
    assert (second["token_ids"], second["prompt_tokens"]) == (wanted.token_ids, wanted.prompt_tokens)
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert third["prompt_tokens"] <= 96
    assert all(x in errors for x in ("context holds 96", "not UTF-8", "forgets the earliest turns"))


def test_ctrl_c_ends_an_answer_and_not_the_chat(folder, capsys, monkeypatch):
    choices = iter(byte_tokenizer().encode("abcdefghi"))

    def choose(*_):
        if (token := next(choices)) == byte_tokenizer().encode("c")[0]:
            signal.raise_signal(signal.SIGINT)
        return token

    monkeypatch.setattr(Sampler, "__call__", choose)
    (first, second), _ = chatted(capsys, monkeypatch, folder, b"one\ntwo\n", "--tokens", 6)
    assert (first, second["text"]) == ({"text": "abc", "stop": "interrupt"}, "defghi")
    assert second["cached_tokens"] > 20


def language(template=None):
    return Language(byte_tokenizer().backend_tokenizer.to_str(), template, {}, Settings(), END + 1, 96)


def test_streamed_pieces_are_complete_characters():
    text = language()
    assert list(text.stream(text.encode("aé東🙂<end>b"))) == [*"aé東🙂b"]
    for seed in range(50):  # Bytes that are no text at all must come out as they do when decoded at once.
        tokens = np.random.default_rng(seed).integers(END + 1, size=30).tolist()
        assert "".join(text.stream(tokens)) == byte_tokenizer().decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{% if %}", "{{ messages.append(1) }}"])
def test_a_failing_template_is_named(template):
    with pytest.raises(ModelError, match="chat template failed"):
        language(template).prompt("x", raw=False)


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [
        *((*x, 0, 0) for x in [(1, 1), (0.5, 1), (1, 0.7), (2, 0.4), (1e-320, 1), (1, 1e-9)]),
        (1, 1, 2, 0),
        (2, 0.7, 4, 0),
        (1, 1, 99, 0.3),
        (2, 0.8, 0, 0.5),
        (1, 0.9, 5, 1),
    ],
)
def test_draws_have_the_chances_that_transformers_gives(temperature, top_p, top_k, min_p):
    logits = np.array([1, -np.inf, 2.5, 0, 2, -1, 1.5], np.float32)
    scaled = torch.tensor(logits)[None] / max(temperature, 1e-3)
    scaled = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 7)(None, scaled))
    wanted = transformers.MinPLogitsWarper(min_p)(None, scaled).softmax(-1)[0].numpy()
    sampler = Sampler(temperature, top_p, 0, top_k, min_p)
    found = np.bincount([sampler(logits) for _ in range(3000)], minlength=7) / 3000
    np.testing.assert_allclose(found, wanted, atol=0.03)
    assert not found[wanted == 0].any()


def test_a_nan_is_no_token():
    with pytest.raises(ModelError, match="nan"):
        Sampler()(np.array([1, np.nan, 2], np.float32))
