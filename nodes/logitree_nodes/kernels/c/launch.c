// The operators with which ONNX Runtime's CUDA provider launches compiled kernels. They need no
// header or library of CUDA's: a node's attribute has the addresses of the driver's two functions.
// backends/cuda/nodes.py writes that attribute, which never reaches a file.
#include <stdio.h>
#include <stdlib.h>

#include "ort.h"

enum { VARIADIC = 2, MOST_TENSORS = 32, MOST_ARGUMENTS = 32 };

// A number that is known once a node runs: fact * times + plus.
typedef struct {
    enum : int64_t { CONSTANT, ADDRESS, ROWS } fact;
    int64_t tensor; // The inputs come first, and then the outputs.
    int64_t times, plus;
} Term;

// It runs if fewest <= count <= most, on ceil(count / per) * times programs, up to `programs`.
typedef struct {
    void *function;
    int64_t threads, shared;
    Term count;
    int64_t fewest, most, per, times, programs;
    int64_t argument_count;
    Term arguments[];
} Launch;

typedef struct {
    Term rows;
    int64_t width;
} Output;

typedef struct {
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                  void *, void **, void **);
    int (*copy)(int64_t, int64_t, size_t, void *);
    int64_t updates; // The first output starts as the first input, and both are float32.
    int64_t input_count, output_count, launch_count;
    Output outputs[]; // The launches follow.
} Program;

typedef struct {
    void *tensors[MOST_TENSORS];
    int64_t rows[MOST_TENSORS]; // -1 until they are asked for.
} Facts;

static Api *api;

static Status *failure(const char *why) { return ORT(api, CreateStatus, ORT_BAD_ARGUMENT, why); }

static Status *outcome(const char *function, int code) {
    if (!code) return NULL;
    char why[64];
    snprintf(why, sizeof why, "CUDA's %s failed with error %d", function, code);
    return failure(why);
}

static Status *evaluate(Term term, Facts *facts, int64_t *result) {
    void *tensor = facts->tensors[term.tensor], *found = NULL;
    int64_t *rows = &facts->rows[term.tensor];
    if (term.fact == ADDRESS) ORT_TRY(GetTensorMutableData, tensor, &found);
    if (term.fact == ROWS && *rows < 0) {
        ORT_TRY(GetTensorTypeAndShape, tensor, &found);
        Status *status = ORT(api, GetDimensions, found, rows, 1);
        ORT(api, ReleaseTensorTypeAndShapeInfo, found);
        if (status) return status;
    }
    *result = (term.fact == ROWS ? *rows : (int64_t)found) * term.times + term.plus;
    return NULL;
}

// ONNX Runtime gives both the same memory where its plan allows, and then there is nothing to do.
static Status *start_from_input(const Program *program, Facts *facts) {
    void *from, *to;
    ORT_TRY(GetTensorMutableData, facts->tensors[0], &from);
    ORT_TRY(GetTensorMutableData, facts->tensors[program->input_count], &to);
    size_t size = facts->rows[program->input_count] * program->outputs[0].width * sizeof(float);
    if (from == to) return NULL;
    return outcome("cuMemcpyDtoDAsync", program->copy((int64_t)to, (int64_t)from, size, NULL));
}

static Status *start(const Program *program, const Launch *launch, Facts *facts) {
    int64_t count, cells[MOST_ARGUMENTS]; // A kernel reads a smaller number from a cell's low half.
    void *arguments[MOST_ARGUMENTS];
    Status *status = evaluate(launch->count, facts, &count);
    if (status || count < launch->fewest || count > launch->most) return status;
    for (int64_t i = 0; i < launch->argument_count; i++)
        if ((status = evaluate(launch->arguments[i], facts, arguments[i] = &cells[i])))
            return status;
    int64_t grid = least(pieces(count, launch->per) * launch->times, launch->programs);
    int code = program->launch(launch->function, grid, 1, 1, launch->threads, 1, 1, launch->shared,
                               NULL, arguments, NULL);
    return outcome("cuLaunchKernel", code);
}

static Status *run(void *kernel, void *context) {
    const Program *program = kernel;
    Facts facts;
    Status *status = NULL;
    for (int64_t i = 0; i < program->input_count; i++) {
        ORT_TRY(KernelContext_GetInput, context, i, &facts.tensors[i]);
        facts.rows[i] = -1;
    }
    for (int64_t i = 0, at = program->input_count; i < program->output_count; i++, at++) {
        int64_t shape[2] = {0, program->outputs[i].width};
        if ((status = evaluate(program->outputs[i].rows, &facts, shape))) return status;
        ORT_TRY(KernelContext_GetOutput, context, i, shape, 2, &facts.tensors[at]);
        facts.rows[at] = shape[0];
    }
    if (program->updates) status = start_from_input(program, &facts);
    const Launch *launch = (const Launch *)&program->outputs[program->output_count];
    for (int64_t i = 0; i < program->launch_count && !status; i++) {
        status = start(program, launch, &facts);
        launch = (const Launch *)&launch->arguments[launch->argument_count];
    }
    return status;
}

static Status *create(const CustomOp *, Api *, void *info, void **kernel) {
    size_t size;
    ORT_TRY(KernelInfoGetAttributeArray_int64, info, "program", NULL, &size);
    if (!(*kernel = malloc(size * sizeof(int64_t)))) return failure("out of memory");
    return ORT(api, KernelInfoGetAttributeArray_int64, info, "program", *kernel, &size);
}

typedef struct {
    CustomOp custom; // First, so that a pointer to it is one to the whole.
    const char *name;
    char provider[32];
} Offer;

static const char *name(const CustomOp *op) { return ((const Offer *)op)->name; }
static const char *provider(const CustomOp *op) { return ((const Offer *)op)->provider; }
static Type any_type(const CustomOp *, size_t) { return ANY_TYPE; }
static size_t one_port(const CustomOp *) { return 1; }
static int variadic(const CustomOp *, size_t) { return VARIADIC; }
static int default_memory(const CustomOp *, size_t) { return 0; }
static int yes(const CustomOp *) { return 1; }
static int no(const CustomOp *) { return 0; }
static void keep_aliases(int *, int *) {}

static size_t first_to_first(int **inputs, int **outputs) {
    static int first = 0;
    *inputs = *outputs = &first;
    return 1;
}

static const CustomOp CUSTOM = {
    .version = ORT_API_VERSION_NEEDED,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = any_type,
    .GetInputTypeCount = one_port,
    .GetOutputType = any_type,
    .GetOutputTypeCount = one_port,
    .KernelDestroy = free,
    .GetInputCharacteristic = variadic,
    .GetOutputCharacteristic = variadic,
    .GetInputMemoryType = default_memory,
    .GetVariadicInputMinArity = yes,
    .GetVariadicInputHomogeneity = no,
    .GetVariadicOutputMinArity = yes,
    .GetVariadicOutputHomogeneity = no,
    .CreateKernelV2 = create,
    .KernelComputeV2 = run,
    .ReleaseAliasMap = keep_aliases,
};

Status *offer_launches(Api *given, void *options) {
    api = given;
    // These few bytes must outlive the session, whose end we are not told of.
    Offer *offers = malloc(2 * sizeof(Offer));
    if (!offers) return failure("out of memory");
    offers[0] = (Offer){CUSTOM, "Launch"};
    size_t size = sizeof offers->provider;
    ORT_TRY(GetSessionConfigEntry, options, "logitree.launches", offers->provider, &size);
    offers[1] = offers[0];
    offers[1].name = "Update", offers[1].custom.GetAliasMap = first_to_first;
    void *domain;
    ORT_TRY(CreateCustomOpDomain, "logitree.cuda", &domain);
    for (int i = 0; i < 2; i++) ORT_TRY(CustomOpDomain_Add, domain, &offers[i]);
    return ORT(api, AddCustomOpDomain, options, domain);
}
