"""A key/value cache that a device can start. It refuses an empty tensor, so the cache starts with
one entry of zeros, and the model masks that entry itself."""

import torch
import transformers

FREE = torch.export.Dim.DYNAMIC


def example_cache(layers, heads, width):
    return [torch.randn(1, heads, 5, width) for _ in range(2 * layers)]


def names(prefix, tensors):
    return [f"{prefix}.{i // 2}.{('key', 'value')[i % 2]}" for i in range(len(tensors))]


def packed(tensors):
    return transformers.DynamicCache(list(zip(tensors[::2], tensors[1::2], strict=True)))


def unpacked(cache):
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def masking(tokens, past):
    """The arguments with which a decoder overlooks the first entry."""
    places = torch.arange(past[0].shape[2] + tokens.shape[1])[None]
    return {"attention_mask": places > 0, "position_ids": places[:, past[0].shape[2] :] - 1}
