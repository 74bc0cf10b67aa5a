// The part of ONNX Runtime's C API that we call. No wheel has its headers, and the API is a table
// of functions that only grows, so each is declared by its place. A test checks the places.
#pragma once

#include "call.h"

enum { ORT_API_VERSION_NEEDED = 18, ORT_BAD_ARGUMENT = 2 };

typedef struct Status Status; // NULL on success.

// Place, name, result and parameters.
#define ORT_FUNCTIONS(X)                                                                           \
    X(0, CreateStatus, Status *, int, const char *)                                                \
    X(26, CreateCustomOpDomain, Status *, const char *, void **)                                   \
    X(27, CustomOpDomain_Add, Status *, void *, const void *)                                      \
    X(28, AddCustomOpDomain, Status *, void *, void *)                                             \
    X(51, GetTensorMutableData, Status *, void *, void **)                                         \
    X(60, GetTensorElementType, Status *, void *, Type *)                                          \
    X(61, GetDimensionsCount, Status *, void *, size_t *)                                          \
    X(62, GetDimensions, Status *, void *, int64_t *, size_t)                                      \
    X(65, GetTensorTypeAndShape, Status *, void *, void **)                                        \
    X(75, AllocatorAlloc, Status *, void *, size_t, void **)                                       \
    X(76, AllocatorFree, Status *, void *, void *)                                                 \
    X(85, KernelInfoGetAttribute_float, Status *, void *, const char *, float *)                   \
    X(86, KernelInfoGetAttribute_int64, Status *, void *, const char *, int64_t *)                 \
    X(87, KernelInfoGetAttribute_string, Status *, void *, const char *, char *, size_t *)         \
    X(88, KernelContext_GetInputCount, Status *, void *, size_t *)                                 \
    X(89, KernelContext_GetOutputCount, Status *, void *, size_t *)                                \
    X(90, KernelContext_GetInput, Status *, void *, size_t, void **)                               \
    X(91, KernelContext_GetOutput, Status *, void *, size_t, const int64_t *, size_t, void **)     \
    X(93, ReleaseStatus, void, Status *)                                                           \
    X(99, ReleaseTensorTypeAndShapeInfo, void, void *)                                             \
    X(132, ReleaseAllocator, void, void *)                                                         \
    X(163, KernelInfoGetAttributeArray_int64, Status *, void *, const char *, int64_t *, size_t *) \
    X(194, GetTensorMemoryInfo, Status *, void *, void **)                                         \
    X(217, CopyKernelInfo, Status *, void *, void **)                                              \
    X(218, ReleaseKernelInfo, void, void *)                                                        \
    X(237, HasSessionConfigEntry, Status *, void *, const char *, int *)                           \
    X(238, GetSessionConfigEntry, Status *, void *, const char *, char *, size_t *)                \
    X(253, KernelContext_GetAllocator, Status *, void *, void *, void **)                          \
    X(274, KernelContext_ParallelFor, Status *, void *, void (*)(void *, size_t), size_t, size_t,  \
      void *)

typedef void (*const Api)(void);

#define DECLARE(place, name, result, ...)                                                          \
    enum { PLACE_##name = place };                                                                 \
    typedef result (*Type_##name)(__VA_ARGS__);
ORT_FUNCTIONS(DECLARE)

#define ORT(api, name, ...) ((Type_##name)(api)[PLACE_##name])(__VA_ARGS__)
#define ORT_TRY(name, ...)                                                                         \
    for (Status *failed = ORT(api, name, __VA_ARGS__); failed;) return failed

typedef struct {
    Api *(*GetApi)(uint32_t version);
} ApiBase;

// What a custom operator tells ONNX Runtime about itself. Those that we leave NULL are void.
typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    Type (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    Type (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    int (*GetVariadicInputMinArity)(const CustomOp *);
    int (*GetVariadicInputHomogeneity)(const CustomOp *);
    int (*GetVariadicOutputMinArity)(const CustomOp *);
    int (*GetVariadicOutputHomogeneity)(const CustomOp *);
    Status *(*CreateKernelV2)(const CustomOp *, Api *, void *info, void **kernel);
    Status *(*KernelComputeV2)(void *kernel, void *context);
    void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion, *GetMayInplace, *ReleaseMayInplace;
    size_t (*GetAliasMap)(int **inputs, int **outputs);
    void (*ReleaseAliasMap)(int *inputs, int *outputs);
};

// One node of a graph.
typedef struct {
    Api *api;
    const Operator *operator;
    int64_t workers;
    void *info;
} Kernel;

Status *compute(void *kernel, void *context);
Status *offer_launches(Api *api, void *options);
