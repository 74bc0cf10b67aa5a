// Offers the operators to a session, whose options name the instruction set and the threads.
#include <stdlib.h>

#include "ort.h"

typedef struct {
    CustomOp custom; // First, so that a pointer to it is one to the whole.
    Kernel kernel;
} Offer;

static const Operator *operator_of(const CustomOp *op) {
    return ((const Offer *)op)->kernel.operator;
}

static size_t count(const Port *ports) {
    size_t found = 0;
    while (found < MOST_PORTS && ports[found].name) found++;
    return found;
}

static const char *name(const CustomOp *op) { return operator_of(op)->name; }
static const char *provider(const CustomOp *) { return "CPUExecutionProvider"; }
static size_t input_count(const CustomOp *op) { return count(operator_of(op)->inputs); }
static size_t output_count(const CustomOp *op) { return count(operator_of(op)->outputs); }
static Type input_type(const CustomOp *op, size_t i) { return operator_of(op)->inputs[i].type; }
static Type output_type(const CustomOp *op, size_t i) { return operator_of(op)->outputs[i].type; }
static int input_kind(const CustomOp *op, size_t i) { return operator_of(op)->inputs[i].optional; }
static int output_kind(const CustomOp *op, size_t i) {
    return operator_of(op)->outputs[i].optional;
}
static int default_memory(const CustomOp *, size_t) { return 0; }

static Status *create(const CustomOp *op, Api *api, void *info, void **created) {
    Kernel *kernel = *created = malloc(sizeof(Kernel));
    if (!kernel) return ORT(api, CreateStatus, ORT_BAD_ARGUMENT, "out of memory");
    *kernel = ((const Offer *)op)->kernel;
    return ORT(api, CopyKernelInfo, info, &kernel->info);
}

static void destroy(void *created) {
    Kernel *kernel = created;
    ORT(kernel->api, ReleaseKernelInfo, kernel->info);
    free(kernel);
}

static const CustomOp CUSTOM = {
    .version = ORT_API_VERSION_NEEDED,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = input_kind,
    .GetOutputCharacteristic = output_kind,
    .GetInputMemoryType = default_memory,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

EXPORT Status *RegisterCustomOps(void *options, const ApiBase *base) {
    Api *api = base->GetApi(ORT_API_VERSION_NEEDED);
    int on_cuda;
    ORT_TRY(HasSessionConfigEntry, options, "logitree.launches", &on_cuda);
    if (on_cuda) return offer_launches(api, options);
    char isa[32], threads[16];
    ORT_TRY(GetSessionConfigEntry, options, "logitree.isa", isa, &(size_t){sizeof isa});
    ORT_TRY(GetSessionConfigEntry, options, "logitree.threads", threads, &(size_t){sizeof threads});
    const InstructionSet *set = instruction_set(isa);
    if (!set) return ORT(api, CreateStatus, ORT_BAD_ARGUMENT, "logitree.isa cannot run here");

    // These few kilobytes must outlive the session, whose end we are not told of.
    Offer *offers = malloc(OPERATORS * sizeof(Offer));
    if (!offers) return ORT(api, CreateStatus, ORT_BAD_ARGUMENT, "out of memory");
    void *domain;
    ORT_TRY(CreateCustomOpDomain, "logitree", &domain);
    for (int i = 0; i < OPERATORS; i++) {
        offers[i] = (Offer){CUSTOM, {api, set->operators[i], most(atoi(threads), 1), NULL}};
        ORT_TRY(CustomOpDomain_Add, domain, &offers[i]);
    }
    return ORT(api, AddCustomOpDomain, options, domain);
}
