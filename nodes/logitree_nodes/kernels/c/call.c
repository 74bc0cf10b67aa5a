// One run of one operator, on ONNX Runtime's tensors, allocator and threads.
#include <setjmp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "ort.h"

enum { MOST_SCRATCH = 24 };

struct Call {
    const Kernel *kernel;
    void *context, *allocator;
    void *scratch[MOST_SCRATCH];
    size_t scratch_count;
    Status *status;
    jmp_buf end;
};

#define TRY(call, name, ...) check(call, ORT((call)->kernel->api, name, __VA_ARGS__))

static void check(Call *call, Status *status) {
    if (!status) return;
    call->status = status;
    longjmp(call->end, 1);
}

static void require_of(Call *call, bool condition, const char *subject, const char *problem) {
    if (condition) return;
    char text[200];
    snprintf(text, sizeof text, "%s %s", subject, problem);
    TRY(call, CreateStatus, ORT_BAD_ARGUMENT, text);
}

void require(Call *call, bool condition, const char *problem) {
    require_of(call, condition, call->kernel->operator->name, problem);
}

Tensor input(Call *call, const char *name, Shape expected) {
    const Port *ports = call->kernel->operator->inputs;
    size_t index = 0, count, rank;
    while (strcmp(ports[index].name, name)) index++;
    void *value = NULL, *info, *data;
    TRY(call, KernelContext_GetInputCount, call->context, &count);
    if (index < count) TRY(call, KernelContext_GetInput, call->context, index, &value);
    require_of(call, value || ports[index].optional, name, "is missing");
    Tensor tensor = {.given = value};
    if (!value) return tensor;

    TRY(call, GetTensorMutableData, value, &data);
    TRY(call, GetTensorTypeAndShape, value, &info);
    TRY(call, GetTensorElementType, info, &tensor.type);
    TRY(call, GetDimensionsCount, info, &rank);
    TRY(call, GetDimensions, info, tensor.shape, MOST_AXES);
    ORT(call->kernel->api, ReleaseTensorTypeAndShapeInfo, info);
    tensor.data = data;
    bool fits = rank == expected.rank;
    for (size_t axis = 0; axis < expected.rank; axis++)
        fits &= expected.sizes[axis] == ANY || expected.sizes[axis] == tensor.shape[axis];
    require_of(call, fits, name, "has the wrong shape");
    return tensor;
}

void *output(Call *call, size_t index, Shape shape) {
    void *value = NULL, *data;
    size_t count;
    TRY(call, KernelContext_GetOutputCount, call->context, &count);
    if (index < count)
        TRY(call, KernelContext_GetOutput, call->context, index, shape.sizes, shape.rank, &value);
    require(call, value, "has too few outputs");
    TRY(call, GetTensorMutableData, value, &data);
    return data;
}

int64_t integer(Call *call, const char *attribute) {
    int64_t value;
    TRY(call, KernelInfoGetAttribute_int64, call->kernel->info, attribute, &value);
    return value;
}

size_t integers(Call *call, const char *attribute, int64_t *values, size_t most) {
    TRY(call, KernelInfoGetAttributeArray_int64, call->kernel->info, attribute, values, &most);
    return most;
}

float real(Call *call, const char *attribute) {
    float value;
    TRY(call, KernelInfoGetAttribute_float, call->kernel->info, attribute, &value);
    return value;
}

float real_or_zero(Call *call, const char *attribute) {
    const Kernel *kernel = call->kernel;
    float value;
    Status *absent =
        ORT(kernel->api, KernelInfoGetAttribute_float, kernel->info, attribute, &value);
    if (absent) ORT(kernel->api, ReleaseStatus, absent);
    return absent ? 0 : value;
}

size_t one_of(Call *call, const char *attribute, const char *const *names) {
    char value[32];
    size_t size = sizeof value, index = 0;
    TRY(call, KernelInfoGetAttribute_string, call->kernel->info, attribute, value, &size);
    while (names[index] && strcmp(names[index], value)) index++;
    require_of(call, names[index], attribute, "is of no known kind");
    return index;
}

void *scratch(Call *call, int64_t count, size_t size) {
    if (!call->allocator) { // That of the first input, which is the session's arena.
        void *value, *memory;
        TRY(call, KernelContext_GetInput, call->context, 0, &value);
        TRY(call, GetTensorMemoryInfo, value, &memory);
        TRY(call, KernelContext_GetAllocator, call->context, memory, &call->allocator);
    }
    size_t bytes;
    bool too_large = __builtin_mul_overflow(most(count, 1), size, &bytes);
    require(call, !too_large && call->scratch_count < MOST_SCRATCH, "needs too much memory");
    TRY(call, AllocatorAlloc, call->allocator, bytes, &call->scratch[call->scratch_count]);
    return call->scratch[call->scratch_count++];
}

int64_t workers(const Call *call) { return call->kernel->workers; }

typedef struct {
    Task *run;
    void *job;
    int64_t tasks;
    _Alignas(64) _Atomic int64_t next;
} Queue;

static void work(void *shared, size_t worker) {
    Queue *queue = shared;
    for (int64_t task; (task = atomic_fetch_add(&queue->next, 1)) < queue->tasks;)
        queue->run(queue->job, task, (int64_t)worker);
}

void in_parallel(Call *call, int64_t tasks, Task *run, void *job) {
    Queue queue = {run, job, tasks, 0};
    size_t hands = (size_t)least(tasks, workers(call));
    if (hands > 1) TRY(call, KernelContext_ParallelFor, call->context, work, hands, 0, &queue);
    else work(&queue, 0);
}

// Apart from `compute`, whose own variables a jump would leave undefined.
static __attribute__((noinline)) void attempt(Call *call) {
    if (!setjmp(call->end)) call->kernel->operator->run(call);
}

Status *compute(void *kernel, void *context) {
    Call call = {.kernel = kernel, .context = context};
    attempt(&call);
    for (size_t i = 0; i < call.scratch_count; i++)
        ORT(call.kernel->api, AllocatorFree, call.allocator, call.scratch[i]);
    if (call.allocator) ORT(call.kernel->api, ReleaseAllocator, call.allocator);
    return call.status;
}
