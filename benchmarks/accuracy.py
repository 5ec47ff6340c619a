"""What each way of quantising saves and costs, on pretrained models and English prose.

Needs `tokenizers<1`, and fetches the two tokenisers by name.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from engine import import_onnxruntime
from tokenizers import Tokenizer

import opulate

_CALIBRATED = 16
"""Texts to calibrate and to budget on. The figures come from the others."""


def sentences():
    prose = " ".join(" ".join(topics.values()).split()).split(". ")
    return [sentence for sentence in prose if 40 < len(sentence) < 500][::15][:100]


def tokens(name, texts):
    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.no_padding()
    return [np.int64([tokenizer.encode(text).ids]) for text in texts]


def first_outputs(model, samples):
    session = opulate.Session(opulate.load(model.to_bytes()), "numpy")
    return (next(iter(session.run(sample).values()))[0] for sample in samples)


def within(model, samples, budget, kind):
    fit = opulate.quantize_within(model, samples, budget, kind=kind)
    print(f"  in float: {', '.join(fit.float_nodes)}")
    return fit.model


def embedder(source, quantized):
    """The cosine between mean-pooled embeddings, against the float model's on onnxruntime."""
    samples = [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
        for x in tokens("sentence-transformers/all-MiniLM-L6-v2", sentences())
    ]
    known, unseen = samples[:_CALIBRATED], samples[_CALIBRATED:]

    def on_onnxruntime(path):
        session = import_onnxruntime().InferenceSession(path)
        return [session.run(None, sample)[0][0] for sample in unseen]

    def units(outputs):
        means = np.array([y.mean(0) for y in outputs])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    def report(name, size, outputs):
        cosines = (units(outputs) * expected).sum(1)
        print(
            f"{name}: {size / 1e6:.1f} MB, cosine {cosines.mean():.4f}, least {cosines.min():.4f}"
        )

    expected, model = units(on_onnxruntime(source)), opulate.convert(source)
    report("quantised ONNX on onnxruntime", quantized.stat().st_size, on_onnxruntime(quantized))
    for name, make in {
        "quantised ONNX, converted": lambda: opulate.convert(quantized),
        "float32": lambda: model,
        "float16": lambda: opulate.to_float16(model),
        "weights": lambda: opulate.quantize_weights(model),
        "mixed bits": lambda: opulate.quantize_weights(model, bits=0),
        "dynamic": lambda: opulate.quantize_dynamic(model),
        "dynamic within 0.05": lambda: within(model, known, 0.05, "dynamic"),
        "int8": lambda: opulate.quantize_int8(model, known),
        "int8 within 0.1": lambda: within(model, known, 0.1, "int8"),
    }.items():
        smaller = make()
        report(name, len(smaller.to_bytes()), first_outputs(smaller, unseen))


def decoder(source):
    """Perplexity, and how often the likeliest next token is the float model's."""
    model = opulate.convert(source)
    cache = [np.zeros([max(n, 0) for n in x.shape], np.float32) for x in model.inputs[3:]]
    texts = tokens("distilbert/distilgpt2", sentences()[_CALIBRATED:])
    samples = [[x, np.ones_like(x), np.arange(x.size)[None], *cache] for x in texts]
    expected = None
    for name, make in {
        "float32": lambda model: model,
        "weights": opulate.quantize_weights,
        "dynamic": opulate.quantize_dynamic,
    }.items():
        smaller, surprises, choices = make(model), [], []
        for x, logits in zip(texts, first_outputs(smaller, samples), strict=True):
            scores = logits[:-1] - logits[:-1].max(1, keepdims=True)
            surprises += [*np.log(np.exp(scores).sum(1)) - scores[range(x.size - 1), x[0, 1:]]]
            choices += [*scores.argmax(1)]
        expected = expected or choices
        print(
            f"{name}: {len(smaller.to_bytes()) / 1e6:.1f} MB, "
            f"perplexity {np.exp(np.mean(surprises)):.1f}, "
            f"same choice {np.equal(choices, expected).mean():.1%} of {len(choices)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minilm", nargs=2, type=Path, metavar=("FLOAT", "QUANTIZED"))
    parser.add_argument("--distilgpt2", type=Path, help="takes ids, mask, positions and its cache")
    arguments = parser.parse_args()
    if arguments.minilm:
        embedder(*arguments.minilm)
    if arguments.distilgpt2:
        decoder(arguments.distilgpt2)
