"""Small language models with random weights, saved as they would be published."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from satura.cli import main

END = 256
TEMPLATE = """{% for message in messages %}
    {% generation %}<{{ message.role }}>{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""


def byte_tokenizer(template=TEMPLATE):
    """One token for each byte, so that characters span tokens, and an end token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)


def save(folder, kind, **changes):
    """Weights are large enough that every position changes the logits."""
    settings = {
        "vocab_size": END + 1,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 96,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def greedy(model, tokens, count):
    """What transformers generates."""
    given = torch.tensor([tokens])
    whole = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False)
    return whole[0, len(tokens) :].tolist()


def generated(capsys, model, prompt, *flags):
    assert main(["generate", str(model), "--prompt", prompt, "--budget", "0", "--json", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)
