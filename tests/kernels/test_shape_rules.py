"""Whatever a shape rule accepts, its kernel delivers: seeded random nodes, valid or not."""

import random
import typing

import numpy as np
import pytest

from opulate.base.errors import LimitError, ModelError
from opulate.registry import Primitive, Site, TensorSpec
from opulate.registry.dispatch import evaluate, find_kernel, infer
from opulate.registry.populate import find_populator, parameter_class, populate
from opulate.registry.primitive import primitive_types
from opulate.schema import ms_schema

FAMILIES = {
    "activation", "binary", "creation", "gather", "join", "losses", "norm", "random", "ranking",
    "reduce", "reshape", "scatter", "slicing", "softmax", "sparse", "unary",
}  # fmt: skip
DTYPES = ["f4"] * 6 + ["i4"] * 3 + ["i8", "u1", "i1", "?", "f8"]
INTEGER_INPUTS = {
    "axes", "axes_or_strides", "axis", "begin", "count", "depth", "end", "indices", "k", "labels",
    "lengths", "more_tables_then_ids", "multiples", "new_shape", "rows", "segment_ids", "shape",
    "size", "sizes", "strides",
}  # fmt: skip
PER_CHANNEL_INPUTS = {"beta", "gamma", "mean", "offset", "scale", "slope", "variance", "weights"}
ATTEMPTS, ENOUGH = 1000, 20


def class_of(op):
    return parameter_class(find_populator(Primitive(op)).value)


OPS = [
    op
    for op in primitive_types()
    if op != "Custom" and class_of(op).__module__.rpartition(".")[2] in FAMILIES
]


def random_attribute(rng, field, annotation, length):
    if field.enum:
        return rng.choice(typing.get_args(annotation) or list(field.enum.numbers))
    if field.name == "data_type":
        return rng.choice([30, 34, 37, 43])
    if field.name in ("number_split", "output_num"):
        return length
    if field.name.startswith("extend_"):
        return rng.choices([0, 0, 0, 1], k=length)
    choices = {"bool": [False, True], "float32": [0, 0.5, 1, 2, -1], "string": [None]}
    values = choices.get(field.type, [0, 0, 0, 1, 1, 2, 3, -1, -2])
    if field.is_vector:
        return rng.choices(values, k=rng.choice([length, length, 0]))
    return rng.choice(values)


def random_input(rng, name, shape, length, dtype):
    if name == "type_id":
        return np.array(rng.choice([30, 32, 34, 35, 37, 43]))
    if name in PER_CHANNEL_INPUTS and rng.random() < 0.8:
        shape = shape[-1:]
    elif name != "x":
        shape = rng.choice([shape, shape, (), (length,), shape[:-1], (length, len(shape))])
    size = int(np.prod(shape))
    if name in INTEGER_INPUTS and rng.random() < 0.95:
        return np.array(rng.choices([0, 0, 1, 1, 2, 3, -1], k=size), np.int32).reshape(shape)
    dtype = np.dtype(dtype if rng.random() < 0.8 else rng.choice(DTYPES))
    values = [0, 1, 2, 3, -1] + [0.5, np.inf, np.nan] * (dtype.kind == "f")
    return np.array(rng.choices(values, k=size)).astype(dtype).reshape(shape)


def random_site(rng, op, batch=None):
    """With a `batch`, input 0 has that many samples."""
    length, fields = rng.randint(1, 3), class_of(op).model_fields
    attrs = {
        name: random_attribute(rng, field, fields[name].annotation, length)
        for name, field in ms_schema().tables[op].fields.items()
        if name in fields
    }
    params = populate(Primitive(op, attrs))
    shape = tuple(rng.choices([0, 1, 1, 2, 2, 3, length], k=rng.randint(0, 3)))
    shape = (batch, *shape) if batch else shape
    names = find_kernel(params).value.function.describe_inputs().split(", ")
    least = sum(name[-1] not in "?." for name in names)
    names = names[: rng.randint(least, len(names))]
    dtype = rng.choice(DTYPES)
    arrays = [random_input(rng, name.rstrip("?."), shape, length, dtype) for name in names]
    outputs = (TensorSpec(()),) * rng.choice([1, 1, 2, 4 if "Fill" in op else length])
    return Site("node", op, params, tuple(map(TensorSpec.of, arrays)), outputs)


def valid_sites(op, batch=None, attempts=ATTEMPTS):
    """Any other error is a kernel that failed, or that broke the promise of its rule."""
    rng, found = random.Random(op), []
    for _ in range(attempts):
        try:
            site = random_site(rng, op, batch)
            found.append((site, evaluate(site)))
        except (ModelError, LimitError):
            continue
        if len(found) == ENOUGH:
            break
    return found


@pytest.mark.parametrize("op", OPS)
def test_the_kernel_delivers_what_the_rule_promises(op):
    sites = valid_sites(op)
    assert sites
    for site, results in sites:
        promised = [(spec.shape, spec.dtype) for spec in infer(site)]
        assert [(result.shape, result.dtype) for result in results] == promised


def test_samples_said_to_be_apart_can_be_run_apart():
    checked = set()
    for op in OPS:
        for site, results in valid_sites(op, batch=2, attempts=100):
            if run_by_sample(site, results):
                checked.add(op)
    assert checked >= {"AddFusion", "Concat", "LayerNormFusion", "ReduceFusion", "Softmax"}


def run_by_sample(site, results):
    """Check the claim, if the operator makes it when every input with two samples is computed."""
    arrays = [spec.value for spec in site.inputs]
    is_batched = [array.shape[:1] == (2,) and array.dtype.kind == "f" for array in arrays]
    if is_batched[:1] != [True] or any(result.shape[:1] != (2,) for result in results):
        return False
    site.outputs = tuple(TensorSpec(result.shape, result.dtype) for result in results)
    site.inputs = tuple(s.like() if b else s for s, b in zip(site.inputs, is_batched, strict=True))
    if not site.params.keeps_samples_apart(site):
        return False
    site.outputs = tuple(spec.like((1, *spec.shape[1:])) for spec in site.outputs)
    for sample in slice(0, 1), slice(1, 2):
        inputs = [a[sample] if b else a for a, b in zip(arrays, is_batched, strict=True)]
        with np.errstate(all="ignore"):
            found = find_kernel(site.params).value.function(site, inputs)
        first = found[0] if isinstance(found, list) else found
        np.testing.assert_allclose(first, results[0][sample], 1e-5, 1e-6, err_msg=repr(site))
    return True
