import torch
import transformers


def tiny_llama(**changes):
    """The same weights each time."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))


def tokens(rows, length=16):
    return torch.randint(3, 256, (rows, length), generator=torch.Generator().manual_seed(1))


def saved_llama(folder, **changes):
    """A folder as the hub would give it, with a tokenizer that reads a byte a token."""
    tiny_llama(vocab_size=384, **changes).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return str(folder)
