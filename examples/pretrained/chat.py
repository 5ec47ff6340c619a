"""From a chat model's name on Hugging Face to a .ms file that takes tokens, and scores the next.

pip install "opulate[torch]" transformers
python chat.py HuggingFaceTB/SmolLM2-135M-Instruct chat.ms
opulate convert chat.ms -o small.ms --quantize weights
opulate app small.ms -o entry
"""

import sys

import torch
import transformers
from caches import FREE, example_cache, masking, names, packed, unpacked

import opulate


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, past):
        result = self.model(
            tokens, past_key_values=packed(past), logits_to_keep=1, **masking(tokens, past)
        )
        return result.logits, *unpacked(result.past_key_values)


def convert(module):
    config = module.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    past = example_cache(config.num_hidden_layers, heads, width)
    return opulate.convert(
        Step(module),
        example_inputs=(torch.tensor([[5, 6, 7]]), past),
        dynamic_shapes=({1: FREE}, [{2: FREE} for _ in past]),
        input_names=["tokens", *names("past", past)],
        output_names=["logits", *names("present", past)],
    )


if __name__ == "__main__":
    name, path = sys.argv[1:]
    convert(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).save(path)
