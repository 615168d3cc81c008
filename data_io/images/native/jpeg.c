// Decoding a window of a JPEG with libjpeg-turbo, configured as TensorFlow configures its own copy.
#include <setjmp.h>
#include <stdlib.h>

#include "huffman.h"

#ifndef LIBJPEG_TURBO_VERSION
#error "The image kernel needs libjpeg-turbo, and this is another libjpeg."
#endif

enum { MAX_PIXELS = 150000000 };  // As in limits.py.

typedef struct {
  struct jpeg_error_mgr errors;  // First, so that libjpeg's pointer to it leads here.
  struct jpeg_decompress_struct jpeg;
  jmp_buf on_error;
  Method method;
  int halvings;
  const Box *window;
  Pixels result;
} Decoding;

static void give_up(j_common_ptr jpeg) { longjmp(((Decoding *)jpeg->err)->on_error, 1); }

// What libjpeg makes of damage differs between its versions, so TensorFlow's own must decide.
static void give_up_at_warnings(j_common_ptr jpeg, int level) {
  if (level < 0) give_up(jpeg);
}

// Reads the header, and then calls `work`. Returns false if the file is unusual or libjpeg objects.
static bool with_decoder(Decoding *decoding, Bytes content, bool (*work)(Decoding *)) {
  j_decompress_ptr jpeg = &decoding->jpeg;
  jpeg->err = jpeg_std_error(&decoding->errors);
  decoding->errors.error_exit = give_up;
  decoding->errors.emit_message = give_up_at_warnings;
  volatile bool is_done = false;
  if (!setjmp(decoding->on_error)) {
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, content.data, content.size);
    jpeg_read_header(jpeg, TRUE);
    is_done = (jpeg->num_components == 1 || jpeg->num_components == CHANNELS) &&
              !jpeg->arith_code && jpeg->data_precision == 8 &&
              (uint64_t)jpeg->image_height * jpeg->image_width <= MAX_PIXELS && work(decoding);
  }
  jpeg_destroy_decompress(jpeg);
  return is_done;
}

static bool read_size(Decoding *decoding) {
  decoding->result.height = (int32_t)decoding->jpeg.image_height;
  decoding->result.width = (int32_t)decoding->jpeg.image_width;
  return true;
}

// If a progressive JPEG lacks a scan, libjpeg smooths it in a way that differs between its
// versions.
static bool has_every_scan(j_decompress_ptr jpeg) {
  for (int i = 0; jpeg->coef_bits && i < jpeg->num_components * DCTSIZE2; i++) {
    if (jpeg->coef_bits[i / DCTSIZE2][i % DCTSIZE2]) return false;
  }
  return true;
}

static bool read_window(Decoding *decoding) {
  j_decompress_ptr jpeg = &decoding->jpeg;
  jpeg->out_color_space = JCS_RGB;
  jpeg->dct_method = decoding->method == ACCURATE ? JDCT_ISLOW : JDCT_IFAST;
  jpeg->do_fancy_upsampling = decoding->method != FAST;
  jpeg->scale_num = 1;
  jpeg->scale_denom = 1U << decoding->halvings;
  jpeg_start_decompress(jpeg);
  if (!has_every_scan(jpeg)) return false;

  Box whole = {0, 0, (int32_t)jpeg->output_height, (int32_t)jpeg->output_width};
  Box window = decoding->window ? *decoding->window : whole;
  if (window.height > whole.height - window.top || window.width > whole.width - window.left) {
    return false;
  }
  // Fancy upsampling blends each pixel with its neighbours, which a crop's edge would lack.
  int32_t margin = decoding->method == FROM_WHOLE ? DCTSIZE : 0;
  JDIMENSION left = (JDIMENSION)max32(window.left - margin, 0);
  JDIMENSION width = (JDIMENSION)min32(window.left + window.width + margin, whole.width) - left;
  jpeg_crop_scanline(jpeg, &left, &width);  // This moves the left edge to that of an MCU.
  if (!jpeg_has_multiple_scans(jpeg)) {
    int blocks = jpeg->num_components > 1 ? jpeg->max_h_samp_factor : 1;
    uint32_t mcu_width = (uint32_t)(blocks * DCTSIZE >> decoding->halvings);
    take_over_huffman(jpeg, left / mcu_width, (width + mcu_width - 1) / mcu_width);
  }

  size_t stride = (size_t)width * CHANNELS, height = (size_t)window.height;
  uint8_t *rows = malloc(stride * height);
  if (!rows) return false;
  size_t skipped_bytes = ((size_t)window.left - left) * CHANNELS;
  decoding->result =
      (Pixels){rows + skipped_bytes, (ptrdiff_t)stride, window.height, window.width, false, rows};
  JSAMPARRAY row_starts =
      jpeg->mem->alloc_small((j_common_ptr)jpeg, JPOOL_IMAGE, height * sizeof rows);
  for (size_t y = 0; y < height; y++) row_starts[y] = rows + y * stride;
  jpeg_skip_scanlines(jpeg, (JDIMENSION)window.top);
  for (size_t y = 0, rows_read = 0; y < height; y += rows_read) {
    rows_read = jpeg_read_scanlines(jpeg, row_starts + y, (JDIMENSION)(height - y));
    if (!rows_read) return false;
  }
  return true;
}

bool jpeg_size(Bytes content, int32_t *height, int32_t *width) {
  Decoding decoding = {0};
  if (!with_decoder(&decoding, content, read_size)) return false;
  *height = decoding.result.height;
  *width = decoding.result.width;
  return true;
}

bool jpeg_window(Bytes content, Method method, int halvings, const Box *window, Pixels *result) {
  Decoding decoding = {.method = method, .halvings = halvings, .window = window};
  if (!with_decoder(&decoding, content, read_window)) {
    free(decoding.result.owned);
    return false;
  }
  *result = decoding.result;
  return true;
}
