// All that an operator sees of its host: tensors, attributes, memory and threads.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

// Numbered as in ONNX.
typedef enum {
    ANY_TYPE = 0,
    FLOAT = 1,
    INT16 = 5,
    INT64 = 7,
    FLOAT16 = 10,
    DOUBLE = 11,
    BFLOAT16 = 16,
} Type;

enum { ANY = -1, MOST_AXES = 3, MOST_PORTS = 14 };

typedef struct {
    size_t rank;
    int64_t sizes[MOST_AXES];
} Shape;

#define SHAPE(...) ((Shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

typedef struct {
    const void *data;
    int64_t shape[MOST_AXES];
    Type type;
    bool given;
} Tensor;

typedef struct Call Call;

// These end the call with an error if they fail, so a task must not use them.
void require(Call *call, bool condition, const char *problem);
Tensor input(Call *call, const char *name, Shape expected);
void *output(Call *call, size_t index, Shape shape);
int64_t integer(Call *call, const char *attribute);
size_t integers(Call *call, const char *attribute, int64_t *values, size_t most);
float real(Call *call, const char *attribute);
float real_or_zero(Call *call, const char *attribute); // For one that older builds lack.
size_t one_of(Call *call, const char *attribute, const char *const *names);
void *scratch(Call *call, int64_t count, size_t size); // Is freed when the call ends.

// Tasks start in order. Each is told which of the `workers` runs it, to find its own scratch.
typedef void Task(void *job, int64_t task, int64_t worker);
int64_t workers(const Call *call);
void in_parallel(Call *call, int64_t tasks, Task *run, void *job);

typedef struct {
    const char *name;
    Type type;
    bool optional;
} Port;

typedef struct {
    const char *name;
    void (*run)(Call *call);
    Port inputs[MOST_PORTS], outputs[MOST_PORTS];
} Operator;

enum { OPERATORS = 8 };

// With z as (logit - maximum) / temperature: the sums of z exp z, and of exp z times a mark.
typedef struct {
    double moment, marked;
} Spread;

// The kernels, as compiled for one instruction set.
typedef struct {
    const char *name;
    const Operator *operators[OPERATORS];
    double (*exp_sum)(const float *logits, int64_t count, double temperature, const float *marks,
                      Spread *spread);
    double (*multiply_add)(int64_t times);
} InstructionSet;

// NULL if there is none of that name that this processor can run.
const InstructionSet *instruction_set(const char *name);

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t count, int64_t size) { return count / size + (count % size > 0); }

INLINE bool all_below(const int64_t *indices, int64_t count, int64_t limit) {
    uint64_t outside = 0;
    for (int64_t i = 0; i < count; i++) outside |= (uint64_t)indices[i] >= (uint64_t)limit;
    return !outside;
}
