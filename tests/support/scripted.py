"""Tiny models that write set texts. Each text is one token, and the next token depends on the last alone."""

import math

import torch
import transformers
from tiny import SIZE, SPECIAL, TEMPLATE, byte_tokenizer


def tokenizer_with(special=(), template=TEMPLATE, response_template=None):
    tokenizer = byte_tokenizer([*SPECIAL, *special], chat_template=template)
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    tokenizer.response_template = response_template
    return tokenizer


def save_scripted(folder, scripts, tokenizer=None):
    """`scripts` maps each answer, a text or a tuple of tokens, to its odds. LoRA can move those."""
    tokenizer = tokenizer or tokenizer_with()
    scripts = {(script,) if isinstance(script, str) else script: odds for script, odds in scripts.items()}
    pieces = list(dict.fromkeys(piece for script in scripts for piece in script))
    tokenizer.add_tokens([piece for piece in pieces if piece not in tokenizer.get_vocab()])
    ids = {piece: tokenizer.convert_tokens_to_ids(piece) for piece in [*pieces, "</s>"]}
    config = transformers.LlamaConfig(**SIZE, vocab_size=len(tokenizer), pad_token_id=0, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    embedding, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
    embedding[:, 0], unit = 1, 0.7 / math.sqrt(config.hidden_size)  # one nat, at the default temperature
    for place, piece in enumerate(pieces, 1):
        embedding[ids[piece], 0], embedding[ids[piece], place] = 0, 1
    for number, (script, odds) in enumerate(scripts.items(), 1):
        head[ids[script[0]], 0], head[ids[script[0]], -number] = unit * (30 + math.log(odds)), 1
        for piece, following in zip(script, [*script[1:], "</s>"], strict=True):
            head[ids[following], pieces.index(piece) + 1] = unit * 60
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
