/* Written by `opulate app`, which replaces this file when it is run again. All models share it.
 * Link with mindspore_lite_ndk. A runner takes one call at a time. */
#pragma once

#include <mindspore/model.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const void *data;
    size_t bytes;
    OH_AI_ShapeInfo shape; /* of an input, needed only where the model leaves an extent open */
} OpulateTensor;

typedef struct {
    const char *name;
    size_t position;
    OH_AI_DataType type;
    OH_AI_ShapeInfo shape;
    OH_AI_ShapeInfo recorded; /* in the self-test */
    double allowed;           /* how far an element may then be off; -1 for random numbers */
} OpulatePort;

/* An input that is fed from an output, and starts as zeros. */
typedef struct {
    size_t input, output;
    OH_AI_ShapeInfo shape;
    size_t bytes;
} OpulateState;

typedef struct {
    const OpulatePort *inputs, *outputs;
    const OpulateState *state;
    size_t input_count, output_count, state_count;
    int threads, test_runs;
    bool float16;
    bool reloads; /* whether the runtime is wrong on a second run, so that each needs a fresh load */
} OpulateSpec;

typedef struct OpulateRunner OpulateRunner;

/* NULL if the model does not load. Its bytes must last until opulate_free. */
OpulateRunner *opulate_load(const OpulateSpec *spec, const void *model, size_t bytes);
void opulate_free(OpulateRunner *runner);

/* These two return NULL, or what went wrong. That text and the outputs last until the next call. */
const char *opulate_run(OpulateRunner *runner, const OpulateTensor *inputs, OpulateTensor *outputs);
const char *opulate_self_test(OpulateRunner *runner, const void *recording, size_t bytes);

/* Forgets what the model has carried from run to run. */
void opulate_reset(OpulateRunner *runner);

#ifdef __cplusplus
}
#endif
