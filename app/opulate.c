/* Written by `opulate app`, which replaces this file when it is run again. All models share it. */
#include "opulate.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(runner, ...) (snprintf((runner)->error, sizeof (runner)->error, __VA_ARGS__), (runner)->error)

struct OpulateRunner {
    const OpulateSpec *spec;
    const void *file;
    size_t file_bytes;
    OH_AI_ModelHandle model;
    bool is_spent;        /* whether the next run has to load the model afresh */
    OpulateTensor *kept;  /* copies of the last run's outputs, by position; the state among them */
    char error[256];
};

static size_t output_count(const OpulateSpec *spec) { return spec->output_count + spec->state_count; }

static size_t byte_count(const OpulatePort *port, const OH_AI_ShapeInfo *shape) {
    size_t count = port->type == OH_AI_DATATYPE_NUMBERTYPE_INT16 ? 2 : 1;
    if (port->type == OH_AI_DATATYPE_NUMBERTYPE_FLOAT32 || port->type == OH_AI_DATATYPE_NUMBERTYPE_INT32) count = 4;
    for (size_t axis = 0; axis < shape->shape_num; axis++) count *= (size_t)shape->shape[axis];
    return count;
}

static OH_AI_ShapeInfo shape_of(OH_AI_TensorHandle tensor) {
    OH_AI_ShapeInfo info = {0};
    const int64_t *extents = OH_AI_TensorGetShape(tensor, &info.shape_num);
    for (size_t axis = 0; axis < info.shape_num; axis++) info.shape[axis] = extents[axis];
    return info;
}

static bool fits(const OH_AI_ShapeInfo *shape, const OH_AI_ShapeInfo *declared) {
    if (shape->shape_num != declared->shape_num) return false;
    for (size_t axis = 0; axis < shape->shape_num; axis++) {
        int64_t extent = shape->shape[axis];
        if (extent <= 0 || (declared->shape[axis] >= 0 && extent != declared->shape[axis])) return false;
    }
    return true;
}

static void forget(const OpulateSpec *spec, OpulateTensor *kept) {
    for (size_t i = 0; kept && i < output_count(spec); i++) {
        free((void *)kept[i].data);
        kept[i].data = NULL;
    }
}

static bool load(OpulateRunner *runner) {
    OH_AI_ModelDestroy(&runner->model);
    runner->model = OH_AI_ModelCreate();
    OH_AI_ContextHandle context = runner->model ? OH_AI_ContextCreate() : NULL;
    OH_AI_DeviceInfoHandle cpu = context ? OH_AI_DeviceInfoCreate(OH_AI_DEVICETYPE_CPU) : NULL;
    if (!cpu) return false;
    OH_AI_DeviceInfoSetEnableFP16(cpu, runner->spec->float16);
    OH_AI_ContextAddDeviceInfo(context, cpu);
    OH_AI_ContextSetThreadNum(context, runner->spec->threads);
    /* The model takes the context over, and to destroy that too would free it twice. */
    return OH_AI_ModelBuild(runner->model, runner->file, runner->file_bytes, OH_AI_MODELTYPE_MINDIR, context) ==
           OH_AI_STATUS_SUCCESS;
}

OpulateRunner *opulate_load(const OpulateSpec *spec, const void *model, size_t bytes) {
    OpulateRunner *runner = calloc(1, sizeof *runner);
    if (!runner) return NULL;
    *runner = (OpulateRunner){.spec = spec, .file = model, .file_bytes = bytes};
    runner->kept = calloc(output_count(spec), sizeof *runner->kept);
    if (runner->kept && load(runner)) return runner;
    opulate_free(runner);
    return NULL;
}

void opulate_free(OpulateRunner *runner) {
    if (!runner) return;
    OH_AI_ModelDestroy(&runner->model);
    forget(runner->spec, runner->kept);
    free(runner->kept);
    free(runner);
}

void opulate_reset(OpulateRunner *runner) { forget(runner->spec, runner->kept); }

/* Runs on `feeds`, in which no data means zeros, and replaces `kept` if all goes well. */
static const char *predict(OpulateRunner *runner, const OpulateTensor *feeds, size_t count, OpulateTensor *kept) {
    if (runner->is_spent && !load(runner)) return "MindSpore Lite cannot load the model";
    runner->is_spent = true;
    OH_AI_TensorHandleArray inputs = OH_AI_ModelGetInputs(runner->model), outputs = {0};
    if (inputs.handle_num != count) return "the file is not that of this model";
    OH_AI_ShapeInfo shapes[count];
    bool is_same = true;
    for (size_t i = 0; i < count; i++) {
        OH_AI_ShapeInfo present = shape_of(inputs.handle_list[i]);
        shapes[i] = feeds[i].shape;
        is_same = is_same && fits(&present, &shapes[i]);
    }
    if (!is_same && OH_AI_ModelResize(runner->model, inputs, shapes, count) != OH_AI_STATUS_SUCCESS) {
        return "the model cannot take these shapes";
    }
    for (size_t i = 0; i < count; i++) {
        void *data = OH_AI_TensorGetMutableData(inputs.handle_list[i]);
        if (!data || OH_AI_TensorGetDataSize(inputs.handle_list[i]) != feeds[i].bytes) return "an input has no room";
        feeds[i].data ? memcpy(data, feeds[i].data, feeds[i].bytes) : memset(data, 0, feeds[i].bytes);
    }
    if (OH_AI_ModelPredict(runner->model, inputs, &outputs, NULL, NULL) != OH_AI_STATUS_SUCCESS ||
        outputs.handle_num != output_count(runner->spec)) {
        return "MindSpore Lite failed to run the model";
    }
    OpulateTensor copies[outputs.handle_num];
    bool has_room = true;
    for (size_t i = 0; i < outputs.handle_num; i++) {
        OH_AI_TensorHandle output = outputs.handle_list[i];
        size_t bytes = OH_AI_TensorGetDataSize(output);
        void *copy = malloc(bytes + 1);
        if (copy && bytes) memcpy(copy, OH_AI_TensorGetData(output), bytes);
        copies[i] = (OpulateTensor){copy, bytes, shape_of(output)};
        has_room = has_room && copy;
    }
    forget(runner->spec, has_room ? kept : copies);
    if (!has_room) return "out of memory";
    memcpy(kept, copies, sizeof copies);
    runner->is_spent = runner->spec->reloads;
    return NULL;
}

static const char *step(OpulateRunner *runner, const OpulateTensor *inputs, OpulateTensor *kept) {
    const OpulateSpec *spec = runner->spec;
    OpulateTensor feeds[spec->input_count + spec->state_count];
    for (size_t i = 0; i < spec->input_count; i++) {
        const OpulatePort *port = &spec->inputs[i];
        OpulateTensor *feed = &feeds[port->position];
        *feed = inputs[i];
        if (!feed->shape.shape_num) feed->shape = port->shape;
        if (!fits(&feed->shape, &port->shape)) return FAIL(runner, "input %s needs a shape that fits", port->name);
        size_t bytes = byte_count(port, &feed->shape);
        if (!feed->data || feed->bytes != bytes) return FAIL(runner, "input %s needs %zu bytes", port->name, bytes);
    }
    for (const OpulateState *pair = spec->state; pair < spec->state + spec->state_count; pair++) {
        feeds[pair->input] = kept[pair->output].data ? kept[pair->output] : (OpulateTensor){NULL, pair->bytes, pair->shape};
    }
    return predict(runner, feeds, spec->input_count + spec->state_count, kept);
}

const char *opulate_run(OpulateRunner *runner, const OpulateTensor *inputs, OpulateTensor *outputs) {
    const char *error = step(runner, inputs, runner->kept);
    for (size_t i = 0; !error && i < runner->spec->output_count; i++) {
        outputs[i] = runner->kept[runner->spec->outputs[i].position];
    }
    return error;
}

static double element(const OpulatePort *port, const char *data) {
    union { float real; int32_t whole; int16_t half; int8_t small; uint8_t byte; } value;
    memcpy(&value, data, byte_count(port, &(OH_AI_ShapeInfo){0}));
    switch (port->type) {
        case OH_AI_DATATYPE_NUMBERTYPE_FLOAT32: return value.real;
        case OH_AI_DATATYPE_NUMBERTYPE_INT32: return value.whole;
        case OH_AI_DATATYPE_NUMBERTYPE_INT16: return value.half;
        case OH_AI_DATATYPE_NUMBERTYPE_INT8: return value.small;
        case OH_AI_DATATYPE_NUMBERTYPE_BOOL: return value.byte != 0; /* float16 kernels store 255 */
        default: return value.byte;
    }
}

static const char *difference(OpulateRunner *runner, const OpulatePort *port, OpulateTensor found, OpulateTensor expected) {
    if (found.bytes != expected.bytes) return FAIL(runner, "%s has another shape", port->name);
    size_t size = byte_count(port, &(OH_AI_ShapeInfo){0});
    for (size_t at = 0; at < found.bytes && port->allowed >= 0; at += size) {
        double value = element(port, (const char *)found.data + at);
        double wanted = element(port, (const char *)expected.data + at);
        if (!(fabs(value - wanted) <= port->allowed)) { /* which also catches NaN */
            return FAIL(runner, "element %zu of %s is %g, not %g", at / size, port->name, value, wanted);
        }
    }
    return NULL;
}

const char *opulate_self_test(OpulateRunner *runner, const void *recording, size_t bytes) {
    const OpulateSpec *spec = runner->spec;
    OpulateTensor recorded[spec->input_count + spec->output_count], kept[output_count(spec)];
    size_t offset = 0;
    for (size_t i = 0; i < spec->input_count + spec->output_count && offset <= bytes; i++) {
        const OpulatePort *port = i < spec->input_count ? &spec->inputs[i] : &spec->outputs[i - spec->input_count];
        recorded[i] = (OpulateTensor){(const char *)recording + offset, byte_count(port, &port->recorded), port->recorded};
        offset += (recorded[i].bytes + 3) / 4 * 4;
    }
    if (offset != bytes) return "the recording is not that of this model";
    memset(kept, 0, sizeof kept);
    const char *error = NULL;
    for (int run = 0; !error && run < spec->test_runs; run++) error = step(runner, recorded, kept);
    for (size_t i = 0; !error && i < spec->output_count; i++) {
        error = difference(runner, &spec->outputs[i], kept[spec->outputs[i].position], recorded[spec->input_count + i]);
    }
    forget(spec, kept);
    return error;
}
