// A faster Huffman decoder for crops, which plugs into libjpeg.
#ifndef LOCKSTEP_HUFFMAN_H
#define LOCKSTEP_HUFFMAN_H

#include <stdio.h>

#include "kernel.h"
// After stdio.h, which it needs and does not include.
#include <jpeglib.h>

// Stands in for libjpeg's entropy decoder, if the file is one sequential scan. Call it after
// jpeg_start_decompress. Only `columns` of MCUs, from `first_column` on, are decoded.
// It keeps its state in client_data, and reports anything irregular through error_exit.
void take_over_huffman(j_decompress_ptr jpeg, uint32_t first_column, uint32_t columns);

#endif
