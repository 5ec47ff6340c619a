"""What each way of quantising saves and costs on pretrained models, beside onnxruntime's quantiser.

Every figure is against the float source on onnxruntime, on inputs that calibration did not see.
Needs `tokenizers<1` and `onnx-ir`, and fetches the tokenisers by name.
"""

import argparse
import logging
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
from engine import import_onnxruntime
from PIL import Image
from tokenizers import Tokenizer

import opulate

PROSE = " ".join(" ".join(topics.values()).split())


def tokenizer(name):
    found = Tokenizer.from_pretrained(name)
    found.no_padding()
    found.no_truncation()
    return found


def sentences(name):
    """32 to calibrate on, and 84 others."""
    texts = [text for text in dict.fromkeys(PROSE.split(". ")) if 40 < len(text) < 500][::13][:116]
    ids = [np.int64([x.ids]) for x in tokenizer(name).encode_batch(texts)]
    return ids[:32], ids[32:]


def passages(name):
    """Of 128 tokens: 32 from the first half of the manual, and 16 from the second."""
    ids = np.int64(tokenizer(name).encode(PROSE).ids)
    first, second = np.array_split(ids[: ids.size // 128 * 128].reshape(-1, 1, 128), 2)
    return list(first[:: len(first) // 32][:32]), list(second[:: len(second) // 16][:16])


def crops(folder, count):
    random, files = np.random.default_rng(0), sorted(folder.iterdir())
    photos = [Image.open(file).convert("RGB") for file in files]
    for at in range(count):
        photo = photos[at % len(photos)]
        side = int(min(photo.size) * random.uniform(0.5, 1))
        x, y = (random.integers(n - side + 1) for n in photo.size)
        pixels = np.float32(photo.resize((224, 224), box=(x, y, x + side, y + side))) / 255
        pixels = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
        yield [pixels.transpose(2, 0, 1)[None]]


def log_softmax(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def as_scores(wanted, found, samples):
    p, q = (
        log_softmax(np.concatenate([np.atleast_2d(y) for y in side])) for side in (wanted, found)
    )
    agreement, divergence = (
        np.mean(p.argmax(1) == q.argmax(1)),
        np.mean((np.exp(p) * (p - q)).sum(1)),
    )
    text = f"top-1 agreement {agreement:.1%}, divergence {divergence:.4f}"
    if samples[0][0].dtype.kind == "f":
        return text
    pairs = zip(found, (sample[0][0, 1:] for sample in samples), strict=True)
    odds = np.concatenate([log_softmax(y)[range(len(ids)), ids] for y, ids in pairs])
    return f"{text}, perplexity {np.exp(-odds.mean()):.1f}"


def as_embeddings(wanted, found, samples):
    a, b = (np.array([y.mean(0) for y in side]) for side in (wanted, found))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return f"cosine {cosines.mean():.4f}, least {cosines.min():.4f}"


def on_onnxruntime(path, samples):
    options = import_onnxruntime().SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = import_onnxruntime().InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    return [session.run(None, dict(zip(names, x, strict=True)))[0][0] for x in samples]


def their_static(source, output, samples):
    from onnxruntime import quantization

    model = onnx.load(source)
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    names = [x.name for x in model.graph.input]
    feeds = (dict(zip(names, sample, strict=True)) for sample in samples)
    reader = argparse.Namespace(get_next=lambda: next(feeds, None))
    kinds = ["Conv", "MatMul", "Gemm", "Gather"]
    quantization.quantize_static(
        model, output, reader, per_channel=True, op_types_to_quantize=kinds
    )


def their_dynamic(source, output, samples):
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]
    quantization.quantize_dynamic(model, output, per_channel=True)


def their_4_bits(source, output, samples):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, output)


def compare(source, known, unseen, judge, ours, theirs, only, keep):
    wanted, model = on_onnxruntime(source, unseen), opulate.convert(source)
    print(f"{source.stem}: {len(model.to_bytes()) / 1e6:.1f} MB, {judge(wanted, wanted, unseen)}")
    for name, quantize in (ours | theirs).items():
        if only and name not in only:
            continue
        with tempfile.TemporaryDirectory() as folder:
            start, path = time.perf_counter(), Path(keep or folder, f"{source.stem} {name}")
            quantize(model, known).save(path) if name in ours else quantize(source, path, known)
            seconds = time.perf_counter() - start
            if name in ours:
                session = opulate.Session(opulate.load(path))
                found = [next(iter(session.run(x).values()))[0] for x in unseen]
            else:
                found = on_onnxruntime(path, unseen)
            size, figures = path.stat().st_size / 1e6, judge(wanted, found, unseen)
        print(f"  {name}: {size:.1f} MB, {figures}; took {seconds:.0f} s", flush=True)


def with_and_without_samples(name, quantize):
    return {
        name: lambda model, samples: quantize(model),
        f"{name}, samples": lambda model, samples: quantize(model, samples=samples),
    }


def with_cache(source, texts):
    ports = onnx.load(source, load_external_data=False).graph.input[3:]
    shapes = [[n.dim_value for n in x.type.tensor_type.shape.dim] for x in ports]
    cache = [np.zeros(shape, np.float32) for shape in shapes]
    return [[x, np.ones_like(x), np.arange(x.size)[None], *cache] for x in texts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "minilm", "distilgpt2", "smollm2", "resnet50":
        parser.add_argument(f"--{name}", type=Path, metavar="ONNX")
    parser.add_argument("--photos", type=Path, nargs=2, metavar=("KNOWN", "UNSEEN"))
    parser.add_argument("--only", action="append", metavar="FORM")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the quantised files")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    run, int8 = partial(compare, only=args.only, keep=args.keep), {"int8": opulate.quantize_int8}
    weights = with_and_without_samples("weights", opulate.quantize_weights)
    dynamic = with_and_without_samples("dynamic", opulate.quantize_dynamic)
    static, their_own = {"their static": their_static}, {"their dynamic": their_dynamic}
    if source := args.minilm:
        texts = sentences("sentence-transformers/all-MiniLM-L6-v2")
        sets = ([[x, np.ones_like(x), np.zeros_like(x)] for x in side] for side in texts)
        mixed = {"mixed bits": lambda model, samples: opulate.quantize_weights(model, bits=0)}
        run(source, *sets, as_embeddings, weights | mixed | dynamic | int8, their_own | static)
    if source := args.distilgpt2:
        sets = (with_cache(source, side) for side in sentences("distilbert/distilgpt2"))
        run(source, *sets, as_scores, weights | dynamic, their_own)
    if source := args.smollm2:
        texts = passages("HuggingFaceTB/SmolLM2-135M-Instruct")
        quantize = partial(opulate.quantize_weights, bits=4, group_size=32)
        forms = with_and_without_samples("4 bits", quantize), {"their 4 bits": their_4_bits}
        run(source, *(with_cache(source, side) for side in texts), as_scores, *forms)
    if source := args.resnet50:
        sets = (list(crops(*pair)) for pair in zip(args.photos, (96, 230), strict=True))
        run(source, *sets, as_scores, weights | int8, static)


if __name__ == "__main__":
    main()
