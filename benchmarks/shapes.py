"""Random models in the shapes of Qwen3. Nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "the of and to in is that for it as was with be by on not he this are or his from at which but have".split()  # noqa: SIM905
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
COMMON = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936, "eos_token_id": 0}
SHAPES = {
    name: COMMON | dict(zip(SIZES, sizes, strict=True))
    for name, sizes in {
        "0.6B": (1024, 3072, 28, 16, True),
        "4B": (2560, 9728, 36, 32, True),
        "32B": (5120, 25600, 64, 64, False),
    }.items()
}


def config_of(shape: str) -> transformers.Qwen3Config:
    return transformers.Qwen3Config(**SHAPES[shape], architectures=["Qwen3ForCausalLM"])


def random_qwen3(folder: str, shape: str) -> str:
    """With a tokenizer of a word for each id."""
    config = config_of(shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    words = ["<end>", *WORDS, *(f"w{n}" for n in range(config.vocab_size - len(WORDS) - 1))]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], unk_token="w0", ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    return folder
