"""MobileNetV2 in int8 beside itself in float32, on opulate and on LiteRT."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from networks import mobilenet_v2
from race import OFFICIAL_PYTHON, Entrant, race
from speed import inputs_for, report

import opulate
from opulate.converter.importers.tflite.file import tflite_schema
from opulate.schema.writer import write

_TOLERANCE = 0.05
"""What quantising may cost, as a share of an output's peak."""


class TfliteWriter:
    """Just enough to give LiteRT the very same integers and scales."""

    def __init__(self):
        self.tensors, self.operators, self.codes, self.buffers = [], [], [], [{}]
        self.indices = {}

    def index(self, tensor, arrange=np.asarray, axis=0):
        if tensor in self.indices:
            return self.indices[tensor]
        record = {"name": tensor.name, "type": tensor.dtype.name.upper(), "shape": tensor.shape}
        if tensor.is_constant:
            data = arrange(tensor.data)
            record |= {"shape": data.shape, "buffer": len(self.buffers)}
            self.buffers.append({"data": data.tobytes()})
        if tensor.quant and tensor.dtype != np.float32:
            scales, zero_points, *_ = zip(*tensor.quant, strict=True)
            entries = {"scale": scales, "zero_point": zero_points, "quantized_dimension": axis}
            record["quantization"] = entries
        self.tensors.append(record)
        return self.indices.setdefault(tensor, len(self.tensors) - 1)

    def add(self, code, inputs, outputs, table=None, **options):
        self.codes.append({"builtin_code": code, "deprecated_builtin_code": 0, "version": 1})
        record = {"opcode_index": len(self.codes) - 1}
        if table:
            record |= {"builtin_options_type": f"{table}Options", "builtin_options": options}
        ends = {"inputs": list(map(self.index, inputs)), "outputs": list(map(self.index, outputs))}
        self.operators.append(record | ends)

    def convolution(self, node):
        params, (x, weight, bias) = node.params, node.inputs
        stride, is_padded = params.stride[0], params.stride[0] > 1
        if is_padded:  # SAME would put the one row that a stride of 2 needs on the other side
            padded = opulate.Tensor("", np.add(x.shape, [0, 1, 1, 0]), x.dtype, quant=x.quant)
            self.add(
                "PAD", [x, opulate.Tensor.constant([[0, 0], [1, 0], [1, 0], [0, 0]])], [padded]
            )
            x = padded
        options = {
            "padding": "VALID" if is_padded else "SAME",
            "stride_h": stride,
            "stride_w": stride,
            "fused_activation_function": params.activation_type.replace("NO_ACTIVATION", "NONE"),
        }
        if params.group == 1:
            self.add("CONV_2D", [x, weight, bias], node.outputs, "Conv2D", **options)
        else:
            self.index(weight, lambda w: w.swapaxes(0, 3), axis=3)
            options["depth_multiplier"] = 1
            self.add(
                "DEPTHWISE_CONV_2D", [x, weight, bias], node.outputs, "DepthwiseConv2D", **options
            )

    def node(self, node):
        ends = node.inputs, node.outputs
        match node.op:
            case "Conv2DFusion":
                self.convolution(node)
            case "QuantDTypeCast":
                self.add("QUANTIZE" if node.outputs[0].dtype == np.int8 else "DEQUANTIZE", *ends)
            case "AddFusion":
                self.add("ADD", *ends, "Add")
            case "AvgPoolFusion":
                axes = opulate.Tensor.constant([1, 2])
                self.add("MEAN", [node.inputs[0], axes], node.outputs, "Reducer", keep_dims=True)
            case "Reshape":
                self.add("RESHAPE", *ends)
            case "MatMulFusion":
                self.index(node.inputs[1], np.transpose)
                self.add("FULLY_CONNECTED", *ends, "FullyConnected")
            case _:
                raise NotImplementedError(node.op)

    def to_bytes(self, model):
        for node in model.nodes:
            self.node(node)
        graph = {"tensors": self.tensors, "operators": self.operators}
        graph |= {end: list(map(self.index, getattr(model, end))) for end in ("inputs", "outputs")}
        record = {"operator_codes": self.codes, "buffers": self.buffers, "subgraphs": [graph]}
        return write(tflite_schema(), {"version": 3} | record)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    model = opulate.convert(mobilenet_v2().SerializeToString(), nhwc_inputs=True)
    inputs, entrants = inputs_for(model), []
    with tempfile.TemporaryDirectory() as scratch:
        for label, form in ("", opulate.quantize_int8(model, [inputs])), (", float32", model):
            ms, tflite = (Path(scratch, f"{len(entrants)}.{kind}") for kind in ("ms", "tflite"))
            form.save(ms)
            tflite.write_bytes(TfliteWriter().to_bytes(form))
            files = {"jit": ms, "litert": tflite} | (
                {"mindspore-lite": ms} if OFFICIAL_PYTHON else {}
            )
            entrants += [
                Entrant(e + label, e, path, inputs, _TOLERANCE) for e, path in files.items()
            ]
        for threads in args.threads:
            report("mobilenet_v2 in int8", threads, race(entrants, threads, args.rounds))


if __name__ == "__main__":
    main()
