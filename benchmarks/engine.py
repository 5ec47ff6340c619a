"""One runtime with one model, in a process of its own, timing runs when asked.

usage: engine.py ENGINE MODEL THREADS INPUTS.npz OUTPUTS.npz

It runs on Python 3.7 too, the only one that MindSpore Lite's package has.
"""

import importlib
import json
import os
import statistics
import sys
import tempfile
import time

import numpy as np


def opulate_on(backend):
    def load(path, threads, inputs):
        import opulate

        session = opulate.Session(opulate.load(path), backend=backend, threads=threads)
        return lambda: list(session.run(inputs).values())

    return load


def mindspore_lite(path, threads, inputs):
    import mindspore_lite as lite

    context, model = lite.Context(), lite.Model()
    context.target = ["cpu"]
    context.cpu.thread_num = threads
    model.build_from_file(path, lite.ModelType.MINDIR_LITE, context)
    shapes = [list(x.shape) for x in inputs]
    if [list(tensor.shape) for tensor in model.get_inputs()] != shapes:
        model.resize(model.get_inputs(), shapes)
    tensors = model.get_inputs()
    inputs = [inputs[i].astype(t.dtype.name.lower(), order="C") for i, t in enumerate(tensors)]

    def run():
        for i, tensor in enumerate(tensors):
            tensor.set_data_from_numpy(inputs[i])
        return [tensor.get_data_to_numpy() for tensor in model.predict(tensors)]

    return run


def import_onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which it reads on import
    return importlib.import_module("onnxruntime")


def onnxruntime(path, threads, inputs):
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = {
        spec.name: inputs[i].astype(np.int64) if "int64" in spec.type else inputs[i]
        for i, spec in enumerate(session.get_inputs())
    }
    return lambda: session.run(None, feeds)


def litert(path, threads, inputs):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=threads)
    interpreter.allocate_tensors()
    sources = [detail["index"] for detail in interpreter.get_input_details()]
    results = [detail["index"] for detail in interpreter.get_output_details()]

    def run():
        for i, source in enumerate(sources):
            interpreter.set_tensor(source, inputs[i])
        interpreter.invoke()
        return [interpreter.get_tensor(result) for result in results]

    return run


def openvino(path, threads, inputs):
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    model.reshape({port: ov.PartialShape(inputs[i].shape) for i, port in enumerate(model.inputs)})
    request = core.compile_model(model, "CPU", openvino_options(threads)).create_infer_request()
    feeds = [inputs[i].astype(p.element_type.to_dtype()) for i, p in enumerate(model.inputs)]
    return lambda: request.infer(feeds, share_inputs=True).to_tuple()


def openvino_options(threads):
    """Left to itself it computes in bfloat16 where the processor can."""
    return {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
    }


def mnn(path, threads, inputs):
    import _tools  # MNN's converter, without the command around it, which reports its use
    import MNN

    with tempfile.TemporaryDirectory() as folder:
        converted, kind = folder + "/model.mnn", path.rsplit(".", 1)[1].upper()
        _tools.mnnconvert(["", "-f", kind, "--modelFile", path, "--MNNModel", converted])
        manager = MNN.nn.create_runtime_manager(({"backend": "CPU", "numThread": threads},))
        module = MNN.nn.load_module_from_file(converted, [], [], runtime_manager=manager)
    expr = MNN.expr
    pairs = zip(inputs, module.get_info()["inputs"])  # noqa: B905
    ports = [(x, port.data_format, port.dtype) for x, port in pairs]

    def run():
        given = [expr.const(x, x.shape, layout, dtype) for x, layout, dtype in ports]
        results = [
            y if y.data_format != expr.NC4HW4 else expr.convert(y, expr.NCHW)
            for y in module.forward(given)
        ]
        return [y.read().copy() for y in results]

    return run


ENGINES = {
    "mnn": mnn,
    "jit": opulate_on("jit"),
    "numpy": opulate_on("numpy"),
    "mindspore-lite": mindspore_lite,
    "onnxruntime": onnxruntime,
    "litert": litert,
    "openvino": openvino,
}


def median_seconds(run, duration):
    run()  # another engine has had the caches
    times, end = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes():
    """From /proc, since getrusage would count the parent's peak too."""
    with open("/proc/self/status") as status:  # noqa: PTH123
        return (
            next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6
        )


def main(engine, path, threads, inputs_path, outputs_path):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some engines print
    with np.load(inputs_path) as stored:
        inputs = [stored[f"arr_{i}"] for i in range(len(stored))]
    run = ENGINES[engine](path, int(threads), inputs)
    np.savez(outputs_path, *run())
    print(json.dumps(peak_megabytes()), file=replies)
    for line in sys.stdin:
        print(json.dumps(median_seconds(run, float(line))), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
