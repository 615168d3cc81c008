// The kernel as TensorFlow ops, which register themselves as the library loads. See ops.py.
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow.h"

enum { MAX_TENSORS = 9, MAX_SIDE = 1 << 20 };

#define DECLARE(result, name, ...) \
  result (*name)(__VA_ARGS__);  // NOLINT(bugprone-macro-parentheses)
static struct {
  TENSORFLOW_FUNCTIONS(DECLARE)
} tf;

// The attributes, all of which every op takes.
typedef struct {
  int64_t method, at_least, fill, rounds, cache_bytes, parallelism;
} Options;

// One run of an op. After a failure, `next_input` and `next_output` return NULL.
typedef struct {
  Context *context;
  Status *status;
  Tensor *tensors[MAX_TENSORS];
  int inputs, outputs;  // How many of each have been taken so far.
} Call;

static Call begin_call(Context *context) {
  return (Call){.context = context, .status = tf.NewStatus()};
}

static void end_call(Call *call) {
  if (tf.GetCode(call->status)) tf.OpKernelContext_Failure(call->context, call->status);
  for (int i = 0; i < MAX_TENSORS; i++) {
    if (call->tensors[i]) tf.DeleteTensor(call->tensors[i]);
  }
  tf.DeleteStatus(call->status);
}

// Fails the op unless `condition` holds. Returns whether the op is still free of failures.
static bool require(Call *call, bool condition) {
  if (!condition && !tf.GetCode(call->status)) {
    tf.SetStatus(call->status, TF_INVALID_ARGUMENT,
                 "An op of Lockstep's got an input of the wrong shape");
  }
  return !tf.GetCode(call->status);
}

// Fails the op with an errno or DAMAGED_RECORD. The message has the form of TensorFlow's own, which
// storage/failures.py reads.
static void fail(Call *call, int error, const char *what) {
  char message[PATH_MAX + 100];
  bool is_damage = error == DAMAGED_RECORD;
  snprintf(message, sizeof message, "%s; %s", what,
           is_damage ? "a damaged record" : strerror(error));
  int code = is_damage ? TF_DATA_LOSS : error == ENOENT ? TF_NOT_FOUND : TF_UNKNOWN;
  tf.SetStatus(call->status, error == ENOMEM ? TF_RESOURCE_EXHAUSTED : code, message);
}

// Takes the next input, which must hold `count` values unless that is negative.
static const Tensor *next_input(Call *call, int64_t count) {
  if (tf.GetCode(call->status)) return NULL;
  Tensor **tensor = &call->tensors[call->inputs];
  tf.GetInput(call->context, call->inputs++, tensor, call->status);
  bool fits = *tensor && (count < 0 || tf.TensorElementCount(*tensor) == count);
  return require(call, fits) ? *tensor : NULL;
}

static const void *next_values(Call *call, int64_t count) {
  const Tensor *tensor = next_input(call, count);
  return tensor ? tf.TensorData(tensor) : NULL;
}

static void *next_output(Call *call, int type, int rank, const int64_t *shape) {
  if (tf.GetCode(call->status)) return NULL;
  size_t size = type == TF_STRING ? sizeof(String) : type == TF_UINT8 || type == TF_BOOL ? 1 : 4;
  for (int axis = 0; axis < rank; axis++) size *= (size_t)shape[axis];
  int i = call->outputs++;
  Tensor *tensor = tf.AllocateOutput(call->context, i, type, shape, rank, size, call->status);
  call->tensors[call->inputs + i] = tensor;
  return tensor ? tf.TensorData(tensor) : NULL;
}

static Pixels pixels_input(Call *call) {
  const Tensor *tensor = next_input(call, -1);
  if (!tensor || !tf.TensorElementCount(tensor) ||
      !require(call, tf.NumDims(tensor) == 3 && tf.Dim(tensor, 2) == CHANNELS &&
                         tf.TensorElementCount(tensor) <= INT32_MAX)) {
    return (Pixels){0};
  }
  int32_t height = (int32_t)tf.Dim(tensor, 0), width = (int32_t)tf.Dim(tensor, 1);
  return (Pixels){tf.TensorData(tensor), (ptrdiff_t)width * CHANNELS, height, width, false, NULL};
}

static Mask mask_input(Call *call) {
  const Tensor *tensor = next_input(call, -1);
  if (!tensor || !require(call, tf.NumDims(tensor) == 3 && tf.Dim(tensor, 2) == 1 &&
                                    tf.TensorElementCount(tensor) <= INT32_MAX)) {
    return (Mask){0};
  }
  return (Mask){tf.TensorData(tensor), (int32_t)tf.Dim(tensor, 0), (int32_t)tf.Dim(tensor, 1)};
}

// Takes the last two inputs, which are the shape and the flips, and allocates the first output.
static Canvas canvas_output(Call *call, const Options *options, int64_t channels) {
  const int32_t *shape = next_values(call, 2);
  const bool *flips = next_values(call, 2);
  if (!shape || !flips ||
      !require(call, min32(shape[0], shape[1]) > 0 && max32(shape[0], shape[1]) < MAX_SIDE)) {
    return (Canvas){0};
  }
  int type = tf.ExpectedOutputDataType(call->context, 0);
  void *data = next_output(call, type, 3, (int64_t[]){shape[0], shape[1], channels});
  if (!data) return (Canvas){0};
  return (Canvas){.height = shape[0],
                  .width = shape[1],
                  .floats = type == TF_FLOAT ? data : NULL,
                  .bytes = data,
                  .bias = options->rounds ? 0.5F : 0,
                  .upside_down = flips[0],
                  .mirrored = flips[1]};
}

// LockstepMeasure: gives an image's size, if the kernel can get its pixels without the graph.
static void measure(void *kernel, Context *context) {
  const Options *options = kernel;
  Call call = begin_call(context);
  const void *content = next_values(&call, 1);
  int32_t *size = next_output(&call, TF_INT32, 1, (int64_t[]){2});
  bool *is_known = next_output(&call, TF_BOOL, 0, NULL);
  if (content && size && is_known) {
    size[0] = size[1] = 0;
    *is_known = image_size(string_at(content), (size_t)options->cache_bytes, &size[0], &size[1]);
  }
  end_call(&call);
}

static bool is_within_limits(Box box) {
  return labs(box.top) < MAX_SIDE && labs(box.left) < MAX_SIDE && labs(box.height) < MAX_SIDE &&
         labs(box.width) < MAX_SIDE;
}

// LockstepRender: decodes, crops and resizes an image. `is_done` is false if the kernel declines.
static void render(void *kernel, Context *context) {
  const Options *options = kernel;
  Call call = begin_call(context);
  const void *content = next_values(&call, 1);
  Pixels decoded = pixels_input(&call), crop;
  const Box *window = next_values(&call, 4), *frame = next_values(&call, 4);
  Canvas canvas = canvas_output(&call, options, CHANNELS);
  bool *is_done = next_output(&call, TF_BOOL, 0, NULL);
  if (content && window && frame && is_done) {
    *is_done = is_within_limits(*frame) &&
               image_window(string_at(content), decoded, *window, (Method)options->method,
                            (int32_t)options->at_least, (size_t)options->cache_bytes, &crop);
    if (*is_done) {
      *is_done = resize_to_canvas(crop, *frame, (float)options->fill, &canvas);
      free(crop.owned);
    }
  }
  end_call(&call);
}

// LockstepRelight: changes the lighting of float pixels, then rounds and flips them.
static void relight(void *kernel, Context *context) {
  const Options *options = kernel;
  Call call = begin_call(context);
  const Tensor *pixels = next_input(&call, -1);
  const float *gain = next_values(&call, 1), *offset = next_values(&call, 1);
  Canvas canvas = canvas_output(&call, options, CHANNELS);
  int64_t count = (int64_t)canvas.height * canvas.width * CHANNELS;
  if (pixels && gain && offset && require(&call, tf.TensorElementCount(pixels) == count) &&
      !relight_to_canvas(tf.TensorData(pixels), *gain, *offset, &canvas)) {
    fail(&call, ENOMEM, "an image");
  }
  end_call(&call);
}

static bool is_within(Box box, Mask mask) {
  return min32(box.top, box.left) >= 0 && min32(box.height, box.width) > 0 &&
         box.height <= mask.height - box.top && box.width <= mask.width - box.left;
}

// LockstepRenderMask: crops, resizes and flips a mask.
static void render_mask(void *kernel, Context *context) {
  Call call = begin_call(context);
  Mask mask = mask_input(&call);
  const Box *window = next_values(&call, 4);
  Canvas canvas = canvas_output(&call, kernel, 1);
  if (window && require(&call, is_within(*window, mask)) &&
      !resize_mask_to_canvas(mask, *window, &canvas)) {
    fail(&call, ENOMEM, "a mask");
  }
  end_call(&call);
}

// LockstepPickMark: gives the offset of a random pixel of a mask that is neither 0 nor `fill`.
static void pick_mark(void *kernel, Context *context) {
  const Options *options = kernel;
  Call call = begin_call(context);
  Mask mask = mask_input(&call);
  const float *draws = next_values(&call, 2);
  int32_t *offset = next_output(&call, TF_INT32, 0, NULL);
  if (draws && offset) *offset = (int32_t)pick_marked_pixel(mask, (uint8_t)options->fill, draws);
  end_call(&call);
}

// Takes the four inputs that say where records lie. The caller frees the result.
static Record *records_input(Call *call, int64_t *count) {
  const Tensor *paths = next_input(call, -1), *files = next_input(call, -1);
  *count = files ? tf.TensorElementCount(files) : 0;
  const int64_t *offsets = next_values(call, *count);
  const int32_t *sizes = next_values(call, *count);
  if (!require(call, *count > 0) || *count < 1 || !paths || !offsets || !sizes) return NULL;
  const int32_t *numbers = tf.TensorData(files);
  Record *records = malloc((size_t)*count * sizeof *records);
  for (int64_t i = 0; records && i < *count; i++) {
    int32_t number = numbers[i];
    if (!require(call, number >= 0 && number < tf.TensorElementCount(paths) && sizes[i] >= 0)) {
      free(records);
      return NULL;
    }
    const uint8_t *path = string_at((const String *)tf.TensorData(paths) + number).data;
    records[i] = (Record){(const char *)path, offsets[i], (size_t)sizes[i], NULL};
  }
  if (!records) fail(call, ENOMEM, "records");
  return records;
}

// LockstepProbe: tells whether records can be read without waiting for the disk.
static void probe(void *kernel, Context *context) {
  (void)kernel;
  Call call = begin_call(context);
  int64_t count;
  Record *records = records_input(&call, &count);
  bool *result = next_output(&call, TF_BOOL, 0, NULL);
  if (records && result) *result = are_in_memory(records, (size_t)count);
  free(records);
  end_call(&call);
}

// LockstepFetch: reads records, and verifies their checksums.
static void fetch(void *kernel, Context *context) {
  const Options *options = kernel;
  Call call = begin_call(context);
  int64_t count;
  Record *records = records_input(&call, &count);
  String *strings = next_output(&call, TF_STRING, 1, &count);
  if (records && strings) {
    int error = 0;
    const char *path = "records";
    for (int64_t i = 0; !error && i < count; i++) {
      if (!(records[i].payload = allocate_string(&strings[i], records[i].size))) error = ENOMEM;
    }
    if (!error) error = read_records(records, (size_t)count, (size_t)options->parallelism, &path);
    if (error) fail(&call, error, path);
  }
  free(records);
  end_call(&call);
}

static void *create_options(Construction *construction) {
  Options *options = calloc(1, sizeof *options);
  if (!options) abort();
  Status *status = tf.NewStatus();
  tf.OpKernelConstruction_GetAttrInt64(construction, "method", &options->method, status);
  tf.OpKernelConstruction_GetAttrInt64(construction, "at_least", &options->at_least, status);
  tf.OpKernelConstruction_GetAttrInt64(construction, "fill", &options->fill, status);
  tf.OpKernelConstruction_GetAttrInt64(construction, "rounds", &options->rounds, status);
  tf.OpKernelConstruction_GetAttrInt64(construction, "cache_bytes", &options->cache_bytes, status);
  tf.OpKernelConstruction_GetAttrInt64(construction, "parallelism", &options->parallelism, status);
  tf.DeleteStatus(status);
  if (options->cache_bytes) cache_hold();
  return options;
}

static void destroy_options(void *kernel) {
  if (((Options *)kernel)->cache_bytes) cache_release();
  free(kernel);
}

static const char *const ATTRIBUTES[] = {"method: int >= 0 = 0",
                                         "at_least: int >= 0 = 0",
                                         "fill: int >= 0 = 0",
                                         "rounds: int >= 0 = 0",
                                         "cache_bytes: int >= 0 = 0",
                                         "parallelism: int >= 1 = 1",
                                         "dtype: {uint8, float} = DT_UINT8"};

#define CANVAS_INPUTS "shape: int32", "flips: bool"
#define RECORD_INPUTS "paths: string", "files: int32", "offsets: int64", "sizes: int32"

static const struct Op {
  const char *name;
  void (*compute)(void *, Context *);
  const char *inputs[MAX_TENSORS], *outputs[MAX_TENSORS];
  bool (*can_run)(void);
} OPS[] = {
    {"LockstepMeasure", measure, {"content: string"}, {"size: int32", "is_known: bool"}, NULL},
    {"LockstepRender",
     render,
     {"content: string", "decoded: uint8", "window: int32", "frame: int32", CANVAS_INPUTS},
     {"pixels: dtype", "is_done: bool"},
     NULL},
    {"LockstepRelight",
     relight,
     {"pixels: float", "gain: float", "offset: float", CANVAS_INPUTS},
     {"relit: uint8"},
     NULL},
    {"LockstepRenderMask",
     render_mask,
     {"mask: uint8", "window: int32", CANVAS_INPUTS},
     {"rendered: uint8"},
     NULL},
    {"LockstepPickMark", pick_mark, {"mask: uint8", "draws: float"}, {"offset: int32"}, NULL},
    {"LockstepProbe", probe, {RECORD_INPUTS}, {"are_in_memory: bool"}, can_read_records},
    {"LockstepFetch", fetch, {RECORD_INPUTS}, {"records: string"}, can_read_records},
};

static void define_op(const struct Op *op) {
  if (op->can_run && !op->can_run()) return;
  OpBuilder *builder = tf.NewOpDefinitionBuilder(op->name);
  for (size_t i = 0; op->inputs[i]; i++) {
    tf.OpDefinitionBuilderAddInput(builder, op->inputs[i]);
  }
  for (size_t i = 0; op->outputs[i]; i++) {
    tf.OpDefinitionBuilderAddOutput(builder, op->outputs[i]);
  }
  for (size_t i = 0; i < sizeof ATTRIBUTES / sizeof *ATTRIBUTES; i++) {
    tf.OpDefinitionBuilderAddAttr(builder, ATTRIBUTES[i]);
  }
  // What a file holds can change, so the ops that read one must not be folded into constants.
  // SetIsStateful ignores its argument, and always marks the op.
  if (op->can_run == can_read_records) tf.OpDefinitionBuilderSetIsStateful(builder, true);
  tf.OpDefinitionBuilderSetShapeInferenceFunction(builder, tf.ShapeInferenceContextSetUnknownShape);
  Status *status = tf.NewStatus();
  tf.RegisterOpDefinition(builder, status);
  KernelBuilder *kernel =
      tf.NewKernelBuilder(op->name, "CPU", create_options, op->compute, destroy_options);
  tf.RegisterKernelBuilder(op->name, kernel, status);
  tf.DeleteStatus(status);
}

// Runs as the library loads. If TensorFlow lacks a function, no op is defined, and loading.py
// notices.
__attribute__((constructor)) static void define_ops(void) {
  void *library = dlopen(TENSORFLOW_LIBRARY, RTLD_NOW | RTLD_NOLOAD);
  if (!library) return;
#define LOOK_UP(result, name, ...) \
  if (!(*(void **)&tf.name = dlsym(library, "TF_" #name))) return;
  TENSORFLOW_FUNCTIONS(LOOK_UP)
  for (size_t i = 0; i < sizeof OPS / sizeof *OPS; i++) define_op(&OPS[i]);
}
