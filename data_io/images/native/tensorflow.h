// The part of TensorFlow's C API that ops.c uses.
//
// It is declared here, and looked up in the running process, so that building needs no TensorFlow.
#ifndef LOCKSTEP_TENSORFLOW_H
#define LOCKSTEP_TENSORFLOW_H

#include <stdlib.h>

#include "kernel.h"

#define TENSORFLOW_LIBRARY "libtensorflow_framework.so.2"

typedef struct Status Status;
typedef struct Tensor Tensor;
typedef struct Construction Construction;
typedef struct Context Context;
typedef struct OpBuilder OpBuilder;
typedef struct KernelBuilder KernelBuilder;
typedef struct Inference Inference;

enum { TF_FLOAT = 1, TF_INT32 = 3, TF_UINT8 = 4, TF_STRING = 7, TF_BOOL = 10 };
enum { TF_UNKNOWN = 2, TF_INVALID_ARGUMENT = 3, TF_NOT_FOUND = 5 };
enum { TF_RESOURCE_EXHAUSTED = 8, TF_DATA_LOSS = 15 };

// clang-format off
#define TENSORFLOW_FUNCTIONS(F)                                                                    \
  F(Status *, NewStatus, void)                                                                     \
  F(void, DeleteStatus, Status *)                                                                  \
  F(void, SetStatus, Status *, int, const char *)                                                  \
  F(int, GetCode, const Status *)                                                                  \
  F(void *, TensorData, const Tensor *)                                                            \
  F(int, NumDims, const Tensor *)                                                                  \
  F(int64_t, Dim, const Tensor *, int)                                                             \
  F(int64_t, TensorElementCount, const Tensor *)                                                   \
  F(void, DeleteTensor, Tensor *)                                                                  \
  F(void, GetInput, Context *, int, Tensor **, Status *)                                           \
  F(int, ExpectedOutputDataType, Context *, int)                                                   \
  F(Tensor *, AllocateOutput, Context *, int, int, const int64_t *, int, size_t, Status *)         \
  F(void, OpKernelContext_Failure, Context *, Status *)                                            \
  F(void, OpKernelConstruction_GetAttrInt64, Construction *, const char *, int64_t *, Status *)    \
  F(OpBuilder *, NewOpDefinitionBuilder, const char *)                                             \
  F(void, OpDefinitionBuilderAddInput, OpBuilder *, const char *)                                  \
  F(void, OpDefinitionBuilderAddOutput, OpBuilder *, const char *)                                 \
  F(void, OpDefinitionBuilderAddAttr, OpBuilder *, const char *)                                   \
  F(void, OpDefinitionBuilderSetIsStateful, OpBuilder *, bool)                                     \
  F(void, OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder *,                               \
    void (*)(Inference *, Status *))                                                               \
  F(void, ShapeInferenceContextSetUnknownShape, Inference *, Status *)                             \
  F(void, RegisterOpDefinition, OpBuilder *, Status *)                                             \
  F(KernelBuilder *, NewKernelBuilder, const char *, const char *, void *(*)(Construction *),      \
    void (*)(void *, Context *), void (*)(void *))                                                 \
  F(void, RegisterKernelBuilder, const char *, KernelBuilder *, Status *)
// clang-format on

// A TF_TString, whose accessors TensorFlow does not export from that library.
enum { INLINE, ON_THE_HEAP, AT_AN_OFFSET, A_VIEW, KINDS };
typedef union {
  uint8_t bytes[24];  // Byte 0 is size * KINDS + kind. A short string follows it.
  struct {
    size_t size, capacity;
    uint8_t *data;
  } heap;
  struct {
    size_t size;
    const uint8_t *data;
  } view;
  struct {
    uint32_t size, offset;
  } near;
} String;

static inline Bytes string_at(const String *string) {
  switch (string->bytes[0] % KINDS) {
    case INLINE:
      return (Bytes){string->bytes + 1, string->bytes[0] / KINDS};
    case ON_THE_HEAP:
      return (Bytes){string->heap.data, string->heap.size / KINDS};
    case AT_AN_OFFSET:
      return (Bytes){string->bytes + string->near.offset, string->near.size / KINDS};
    default:
      return (Bytes){string->view.data, string->view.size / KINDS};
  }
}

// Allocates `size` bytes for an empty string, to be filled. TensorFlow frees them with the tensor.
static inline uint8_t *allocate_string(String *string, size_t size) {
  uint8_t *data = malloc(size + 1);
  if (!data) return NULL;
  data[size] = 0;
  string->heap.size = size * KINDS + ON_THE_HEAP;
  string->heap.capacity = size;
  return string->heap.data = data;
}

#endif
