"""CustomNormalize, SkipGram and CustomExtractFeatures: from a sentence to hashed n-grams."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from opulate.base.limits import current_limits
from opulate.kernels.common.checks import NonNegative, Positive, require, require_kind
from opulate.kernels.common.farmhash import fingerprint
from opulate.registry import (
    OpParameter,
    TensorSpec,
    ValueNeeded,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.schema.dtypes import FLOAT32, INT32, OBJECT, Array

_LONGEST_SENTENCE = 300
_FEATURES = 1_000_000
_ONLY_MARKERS = (b"<S>", b"<E>", b"<S> <E>")
_BYTES_BESIDE_A_STRING = 128

_CLITIC = rb"\s('t|'nt|n't|'d|'ll|'s|'m|'ve|'re)"
_SPELLED_OUT = {b"'ll": b"will", b"'nt": b"not", b"'re": b"are", b"'ve": b"have", b"n't": b"not"}
# In the order of their use. The look-behinds keep matching linear in the text's length.
_REWRITES = (
    (rb'[.*()"]', b""),
    (_CLITIC + rb"([\s,;:/])", rb"\1\2"),
    (_CLITIC + rb"\Z", rb"\1"),
    *((rb"(?<!\S)(\S+)" + short, rb"\1 " + word) for short, word in _SPELLED_OUT.items()),
    (rb"i'm", b"i am"),
    (rb"([?!])\1+", rb"\1"),
    (rb"(?<![^?!])([^?!]+)([?!])", rb"\1 \2 "),
    (rb"([?!])([?!])", rb"\1 \2"),
)


@reg_populate("CustomNormalize")
class NormalizeTextParameter(OpParameter):
    pass


@reg_populate("SkipGram")
class SkipGramParameter(OpParameter):
    ngram_size: Positive
    max_skip_size: NonNegative = 0
    include_all_grams: bool = False


@reg_populate("CustomExtractFeatures")
class ExtractFeaturesParameter(OpParameter):
    pass


def _require_strings(spec: TensorSpec) -> None:
    require_kind(spec, "O", "the text")
    is_tensor = spec.value is None or isinstance(spec.value, np.ndarray)
    require(is_tensor, "the text must be strings, not a list or a closure")


@reg_shape(NormalizeTextParameter)
def normalize_shape(params: NormalizeTextParameter, text: TensorSpec) -> TensorSpec:
    _require_strings(text)
    return text.like()


@reg_kernel(NormalizeTextParameter)
def normalize(params: NormalizeTextParameter, text: Array) -> Array:
    """Lower case, with contractions spelled out, between the markers <S> and <E>."""
    return np.array([_normalized(sentence) for sentence in text.flat], OBJECT).reshape(text.shape)


def _normalized(sentence: bytes) -> bytes:
    sentence = sentence.lower().strip()
    for pattern, replacement in _REWRITES:
        sentence = re.sub(pattern, replacement, sentence)
    return b"<S> %b <E>" % sentence.strip(b" \t\n\v\f\r,:;-&'\"")[:_LONGEST_SENTENCE]


@reg_shape(SkipGramParameter)
def skip_gram_shape(params: SkipGramParameter, text: TensorSpec) -> TensorSpec:
    _require_strings(text)
    require(text.size, "expected a sentence, found no string")
    raise ValueNeeded


@reg_kernel(SkipGramParameter)
def skip_gram(params: SkipGramParameter, text: Array) -> Array:
    """The n-grams of the first string. A shorter one comes after those that continue it."""
    words = [word for word in text.flat[0].split(b" ") if word]
    _check_gram_count(params, words)
    return np.array([b" ".join(words[i] for i in g) for g in _grams(params, len(words))], OBJECT)


def _check_gram_count(params: SkipGramParameter, words: list[bytes]) -> None:
    """The count can be exponential, so work it out before listing any."""
    word_bytes = max(map(len, words), default=0) + 1
    reach = np.maximum(np.arange(len(words)) - params.max_skip_size - 1, 0)
    ending_at, size = np.ones(len(words)), 0
    for length in range(1, min(params.ngram_size, len(words)) + 1):
        size += int(ending_at.sum()) * (_BYTES_BESIDE_A_STRING + length * word_bytes)
        current_limits().check("max_tensor_bytes", size, "the size in bytes of the n-grams")
        before = np.concatenate([[0], ending_at.cumsum()])
        ending_at = before[:-1] - before[reach]


def _grams(params: SkipGramParameter, count: int) -> Iterator[list[int]]:
    """Word positions, depth first."""
    gram: list[int] = []
    choices = [iter(range(count))]
    while choices:
        position = next(choices[-1], None)
        if position is not None:
            gram.append(position)
            end = min(position + params.max_skip_size + 2, count)
            choices.append(iter(range(position + 1, end if len(gram) < params.ngram_size else 0)))
            continue
        if gram and (params.include_all_grams or len(gram) == params.ngram_size):
            yield gram
        choices.pop()
        del gram[-1:]


@reg_shape(ExtractFeaturesParameter)
def extract_features_shape(params: ExtractFeaturesParameter, text: TensorSpec) -> list[TensorSpec]:
    _require_strings(text)
    return [TensorSpec([max(text.size, 1)], dtype) for dtype in (INT32, FLOAT32)]


@reg_kernel(ExtractFeaturesParameter)
def extract_features(params: ExtractFeaturesParameter, text: Array) -> tuple[Array, Array]:
    """Each n-gram's hash, and its number of words. Bare markers, or no n-gram at all, give 0."""
    hashes, weights = (np.zeros(max(text.size, 1), dtype) for dtype in (INT32, FLOAT32))
    for index, gram in enumerate(text.flat):
        if gram not in _ONLY_MARKERS:
            hashes[index], weights[index] = fingerprint(gram) % _FEATURES, gram.count(b" ") + 1
    return hashes, weights
