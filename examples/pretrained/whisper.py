"""From Whisper's name on Hugging Face to two .ms files.

    pip install "opulate[torch]" transformers
    python whisper.py openai/whisper-tiny encoder.ms decoder.ms

The encoder runs once, on a log-mel spectrogram, and gives the keys and values of the sound. The
decoder takes those and the new tokens, and scores the next.
"""

import sys

import torch
import transformers
from caches import FREE, example_cache, masking, names, packed, unpacked

import opulate


class Encoder(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.model = whisper.model

    def forward(self, spectrogram):
        sound = self.model.encoder(spectrogram).last_hidden_state
        return [
            project(sound).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
            for attention in (layer.encoder_attn for layer in self.model.decoder.layers)
            for project in (attention.k_proj, attention.v_proj)
        ]


class Decoder(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, tokens, sound, past):
        cache = transformers.EncoderDecoderCache(packed(past), packed(sound))
        # With the sound's keys and values at hand, its states only have to be present.
        result = self.decoder(
            tokens, encoder_hidden_states=sound[0], past_key_values=cache, **masking(tokens, past)
        )
        return self.head(result.last_hidden_state[:, -1:]), *unpacked(cache.self_attention_cache)


def convert(whisper):
    config, heads = whisper.config, whisper.config.decoder_attention_heads
    spectrogram = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    with torch.no_grad():
        sound = [x.contiguous() for x in Encoder(whisper)(spectrogram)]
    past = example_cache(config.decoder_layers, heads, config.d_model // heads)
    encoder = opulate.convert(
        Encoder(whisper), example_inputs=(spectrogram,), output_names=names("sound", sound)
    )
    return encoder, opulate.convert(
        Decoder(whisper),
        example_inputs=(torch.tensor([[5, 6, 7]]), sound, past),
        dynamic_shapes=({1: FREE}, [None for _ in sound], [{2: FREE} for _ in past]),
        input_names=["tokens", *names("sound", sound), *names("past", past)],
        output_names=["logits", *names("present", past)],
    )


if __name__ == "__main__":
    name, *paths = sys.argv[1:]
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    for model, path in zip(convert(whisper), paths, strict=True):
        model.save(path)
