// The target for libFuzzer. The last bytes of an input choose what to do with the image before
// them.
//
// Besides what the sanitizers find, it aborts if the decoded cache changes a result, or if the
// kernel accepts a JPEG that libjpeg's own Huffman decoder reads otherwise.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "huffman.h"

enum { CHOICE_BYTES = 12, MAX_PIXELS = 1 << 19, CACHE_BYTES = 1 << 24 };

static jmp_buf on_error;

static void give_up(j_common_ptr jpeg) {
  (void)jpeg;
  longjmp(on_error, 1);
}

static void say_nothing(j_common_ptr jpeg) { (void)jpeg; }

// Decodes a window with the calls that TensorFlow makes, for which a warning is no failure.
static bool libjpeg_agrees(Bytes content, int halvings, Box window, Pixels ours) {
  struct jpeg_decompress_struct jpeg;
  struct jpeg_error_mgr errors;
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = give_up;
  errors.output_message = say_nothing;
  jpeg_create_decompress(&jpeg);
  volatile bool agrees = false;
  if (!setjmp(on_error)) {
    jpeg_mem_src(&jpeg, content.data, content.size);
    jpeg_read_header(&jpeg, TRUE);
    jpeg.out_color_space = JCS_RGB;
    jpeg.dct_method = JDCT_IFAST;
    jpeg.do_fancy_upsampling = FALSE;
    jpeg.scale_denom = 1U << halvings;
    jpeg_start_decompress(&jpeg);
    JDIMENSION left = (JDIMENSION)window.left, width = (JDIMENSION)window.width;
    jpeg_crop_scanline(&jpeg, &left, &width);
    jpeg_skip_scanlines(&jpeg, (JDIMENSION)window.top);
    JSAMPARRAY row = jpeg.mem->alloc_sarray((j_common_ptr)&jpeg, JPOOL_IMAGE, width * CHANNELS, 1);
    int32_t y = 0;
    while (y < window.height && jpeg_read_scanlines(&jpeg, row, 1) &&
           !memcmp(row[0] + values_in(window.left - (int32_t)left), ours.first + y * ours.stride,
                   values_in(window.width))) {
      y++;
    }
    agrees = y == window.height;
  }
  jpeg_destroy_decompress(&jpeg);
  return agrees;
}

static Box window_in(int32_t height, int32_t width, const uint8_t *choice) {
  int32_t top = height * choice[0] / 256, left = width * choice[1] / 256;
  return (Box){top, left, 1 + (height - top - 1) * choice[2] / 255,
               1 + (width - left - 1) * choice[3] / 255};
}

// Returns the rendered bytes, or NULL if the kernel declines.
static uint8_t *render(Bytes content, Box window, const uint8_t *choice, size_t cache_bytes) {
  int32_t side = 1 + choice[4] % 64, height = 1 + choice[11] / 4;
  Method method = (Method)(choice[11] % 3);
  Box frame = {(int8_t)choice[5] / 4, (int8_t)choice[6] / 4, choice[7], choice[8]};
  size_t count = (size_t)height * values_in(side);
  Canvas floats = {.height = height, .width = side, .floats = malloc(count * sizeof(float))};
  Canvas bytes = {height, side, NULL, malloc(count), 0.5F, choice[9] & 1, choice[9] & 2};
  Pixels crop = {0};
  bool is_done = image_window(content, (Pixels){0}, window, method, method == FAST ? side : 0,
                              cache_bytes, &crop) &&
                 resize_to_canvas(crop, frame, 114, choice[9] & 4 ? &floats : &bytes) &&
                 (!(choice[9] & 4) || relight_to_canvas(floats.floats, 1.3F, -20, &bytes));
  free(crop.owned);
  free(floats.floats);
  if (is_done) return bytes.bytes;
  free(bytes.bytes);
  return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size <= CHOICE_BYTES) return 0;
  const uint8_t *choice = data + size - CHOICE_BYTES;
  uint8_t *copy = malloc(size - CHOICE_BYTES);  // So that reading past the image is noticed.
  Bytes content = {memcpy(copy, data, size - CHOICE_BYTES), size - CHOICE_BYTES};
  int32_t height, width;
  if (image_size(content, 0, &height, &width) && (int64_t)height * width <= MAX_PIXELS) {
    Box window = window_in(height, width, choice);
    cache_hold();
    uint8_t *uncached = render(content, window, choice, 0);
    uint8_t *cached = render(content, window, choice, CACHE_BYTES);
    size_t count = (size_t)(1 + choice[4] % 64) * (size_t)(1 + choice[11] / 4) * CHANNELS;
    if (uncached && (!cached || memcmp(uncached, cached, count) != 0)) abort();
    cache_release();
    free(uncached);
    free(cached);

    int halvings = choice[10] % (MAX_HALVINGS + 1);
    Pixels ours;
    window = window_in(max32(1, height >> halvings), max32(1, width >> halvings), choice);
    if (jpeg_window(content, FAST, halvings, &window, &ours)) {
      if (!libjpeg_agrees(content, halvings, window, ours)) abort();
      free(ours.owned);
    }
  }
  free(copy);
  return 0;
}
