// Huffman decoding, which is over half of libjpeg's time for a crop.
//
// A JPEG cannot be entered in the middle, so libjpeg decodes every block above and beside a crop.
// This decoder skips those blocks several codes at a time, and decodes the rest with fewer
// branches.
//
// An MCU is the group of 8x8 blocks, of all colours, that covers one patch of the image.
#include "huffman.h"

#include <string.h>

enum {
  LOOKAHEAD = 10,  // Bits that index a table.
  LONGEST_CODE = 16,
  LAST = DCTSIZE2 - 1,  // The index of a block's last coefficient.
  DAMAGED = DCTSIZE2,   // A step that goes past LAST, which marks an invalid code.
  END_OF_BLOCK = 128,   // A step that goes further past LAST than any damage can.
  PADDING = 4096,       // More bytes than an MCU can take, so one bounds check per MCU is enough.
};

// The position in the block of each coefficient. An index beyond the block lands on the DC value,
// which is harmless since that is written last.
static const uint8_t ZIGZAG[END_OF_BLOCK + DCTSIZE2] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

// One Huffman code, with the value that follows it.
typedef struct {
  uint8_t bits;         // The length of both. 0 if the code and the sign exceed the lookahead.
  uint8_t step;         // How far the symbol advances the index of the coefficient.
  uint16_t correction;  // Adding this to those bits removes the code and gives the value its sign.
} Symbol;

// All the symbols that start within the lookahead, to be skipped at once.
typedef struct {
  uint8_t bits, step;
  uint16_t step_before_last;
} Skip;

typedef struct {
  const JHUFF_TBL *source;
  bool is_dc;
  Symbol symbols[1 << LOOKAHEAD];
  Skip skips[1 << LOOKAHEAD];
  uint32_t ends[LONGEST_CODE + 1];    // For each length, one past the last code of that length.
  int32_t offsets[LONGEST_CODE + 1];  // For each length, from a code to its index in huffval.
} Table;

typedef struct {
  const uint8_t *next;
  uint64_t bits;   // The buffered bits, with the next one highest.
  uint32_t count;  // How many bits are buffered.
} BitReader;

typedef struct {
  BitReader reader;
  const uint8_t **starts;  // Where each restart interval starts, and then where the last ends.
  uint32_t intervals, interval, interval_length;
  uint32_t requested, passed;  // MCUs that libjpeg has requested, and that the reader is past.
  uint32_t first_column, columns;
  int32_t predictions[MAX_COMPS_IN_SCAN];
  const Table *dc[D_MAX_BLOCKS_IN_MCU], *ac[D_MAX_BLOCKS_IN_MCU];
  Table tables[2][NUM_HUFF_TBLS];
} Decoder;

// The start of libjpeg's private jpeg_entropy_decoder, which is the same in every version.
typedef struct {
  void (*start_pass)(j_decompress_ptr);
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
} EntropyDecoder;

#define INLINE static inline __attribute__((always_inline))

static void require(j_decompress_ptr jpeg, bool condition) {
  if (condition) return;
  jpeg->err->error_exit((j_common_ptr)jpeg);
  __builtin_unreachable();
}

static void *allocate(j_decompress_ptr jpeg, size_t size) {
  return jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, size);
}

// Builds the symbol for a code and the first bit of its value. A first bit of 0 means negative.
static Symbol symbol_of(const Table *table, uint32_t length, uint32_t code, uint32_t sign) {
  uint32_t run_and_size = table->source->huffval[table->offsets[length] + (int32_t)code];
  uint32_t zeros = run_and_size >> 4, size = run_and_size & 15;
  if (table->is_dc ? run_and_size > 11 : size > 10) return (Symbol){1, DAMAGED, 0};
  uint32_t step = size || zeros == 15 ? zeros + 1 : END_OF_BLOCK;
  uint32_t surplus = (code << size) + (sign ? 0 : (1U << size) - 1);
  return (Symbol){(uint8_t)(length + size), (uint8_t)step, (uint16_t)-surplus};
}

static void build_skips(Table *table, const uint8_t *lengths) {
  const uint32_t all = (1 << LOOKAHEAD) - 1;
  for (uint32_t index = 0; index <= all; index++) {
    Skip skip = {0, 0, DCTSIZE2};  // Never taken, unless a symbol fits.
    while (skip.bits < LOOKAHEAD && skip.step < LAST) {
      uint32_t rest = (index << skip.bits) & all;
      Symbol next = table->symbols[rest];
      if (!next.bits || skip.bits + lengths[rest] > LOOKAHEAD) break;
      skip = (Skip){(uint8_t)(skip.bits + next.bits), (uint8_t)(skip.step + next.step), skip.step};
    }
    table->skips[index] = skip;
  }
}

// Builds the lookup tables, unless that is done. libjpeg has checked that the codes fit their
// lengths.
static const Table *prepare_table(Table *table, const JHUFF_TBL *source, bool is_dc) {
  if (table->source) return table;
  table->source = source;
  table->is_dc = is_dc;
  memset(table->symbols, 0, sizeof table->symbols);
  uint8_t lengths[1 << LOOKAHEAD] = {0};
  for (uint32_t length = 1, code = 0, place = 0; length <= LONGEST_CODE; length++, code <<= 1) {
    table->offsets[length] = (int32_t)place - (int32_t)code;
    table->ends[length] = code + source->bits[length];
    for (uint32_t start = 2 * code; length < LOOKAHEAD && start < 2 * table->ends[length];
         start++) {
      Symbol symbol = symbol_of(table, length, start / 2, start % 2);
      uint32_t spare = LOOKAHEAD - length - 1;
      for (uint32_t index = start << spare; index < (start + 1) << spare; index++) {
        table->symbols[index] = symbol;
        lengths[index] = (uint8_t)length;
      }
    }
    code = table->ends[length];
    place += source->bits[length];
  }
  if (!is_dc) build_skips(table, lengths);
  return table;
}

// The slow path, for a code that is too long for the lookup table.
static Symbol long_symbol(const Table *table, uint64_t bits) {
  for (uint32_t length = LOOKAHEAD; length <= LONGEST_CODE; length++) {
    uint32_t start = (uint32_t)(bits >> (63 - length));
    if (start / 2 < table->ends[length]) return symbol_of(table, length, start / 2, start % 2);
  }
  return (Symbol){1, DAMAGED, 0};
}

// Fills the bit buffer without a branch. It then holds two symbols and the lookahead after them.
INLINE void refill(BitReader *reader) {
  uint64_t word;
  memcpy(&word, reader->next, sizeof word);
  reader->bits |= __builtin_bswap64(word) >> reader->count;
  reader->next += (63 - reader->count) >> 3;
  reader->count |= 56;
}

// Returns the next index into a table. It reads before it refills, so the lookup need not wait.
INLINE uint32_t look_ahead(BitReader *reader, bool refills) {
  uint32_t index = (uint32_t)(reader->bits >> (64 - LOOKAHEAD));
  if (refills) refill(reader);
  return index;
}

INLINE Symbol symbol_at(const BitReader *reader, const Table *table, uint32_t index) {
  const Symbol *symbol = &table->symbols[index];
  return __builtin_expect(symbol->bits, 1) ? *symbol : long_symbol(table, reader->bits);
}

INLINE void drop_bits(BitReader *reader, uint32_t bits) {
  reader->bits <<= bits;
  reader->count -= bits;
}

INLINE JCOEF take_value(BitReader *reader, Symbol symbol) {
  uint64_t both = reader->bits >> (64 - symbol.bits);
  drop_bits(reader, symbol.bits);
  return (JCOEF)(both + symbol.correction);
}

// Decodes one symbol into `block`. If `block` is NULL, it skips several symbols where it can.
// Returns the index of the coefficient that it has reached.
INLINE uint32_t advance(BitReader *reader, const Table *table, JCOEF *block, uint32_t index,
                        bool refills) {
  uint32_t ahead = look_ahead(reader, refills);
  const Skip *skip = &table->skips[ahead];
  if (!block && __builtin_expect(index + skip->step_before_last < LAST, 1)) {
    drop_bits(reader, skip->bits);
    return index + skip->step;
  }
  Symbol symbol = symbol_at(reader, table, ahead);
  JCOEF value = take_value(reader, symbol);
  index += symbol.step;
  if (block) block[ZIGZAG[index]] = value;
  return index;
}

// Reads one MCU. Unless `keeps_blocks` is set, it skips the blocks and updates only the running DC
// values.
INLINE void read_mcu(j_decompress_ptr jpeg, Decoder *decoder, JBLOCKROW *blocks,
                     bool keeps_blocks) {
  BitReader reader = decoder->reader;
  bool is_valid = true;
  for (int i = 0; i < jpeg->blocks_in_MCU; i++) {
    Symbol symbol = symbol_at(&reader, decoder->dc[i], look_ahead(&reader, true));
    int32_t dc = decoder->predictions[jpeg->MCU_membership[i]] += take_value(&reader, symbol);
    JCOEF *block = keeps_blocks ? blocks[i][0] : NULL;
    if (keeps_blocks && !block) __builtin_unreachable();
    const Table *ac = decoder->ac[i];
    uint32_t index = 0;
    while ((index = advance(&reader, ac, block, index, false)) < LAST &&
           (index = advance(&reader, ac, block, index, true)) < LAST) {
    }
    if (block) block[0] = (JCOEF)dc;
    is_valid &= (symbol.step != DAMAGED) & (dc == (JCOEF)dc) & (index - DAMAGED >= DCTSIZE2);
  }
  require(jpeg,
          is_valid && reader.next - reader.count / 8 <= decoder->starts[decoder->interval + 1]);
  decoder->reader = reader;
  decoder->passed++;
}

static void restart(Decoder *decoder, uint32_t interval) {
  decoder->interval = interval;
  decoder->passed = interval * decoder->interval_length;
  decoder->reader = (BitReader){decoder->starts[interval], 0, 0};
  memset(decoder->predictions, 0, sizeof decoder->predictions);
  refill(&decoder->reader);
}

// Skips ahead to `mcu`, and decodes it into `blocks`.
ALSO_FOR("bmi2")
static void seek_and_decode(j_decompress_ptr jpeg, uint32_t mcu, JBLOCKROW *blocks) {
  Decoder *decoder = jpeg->client_data;
  if (mcu - decoder->interval * decoder->interval_length >= decoder->interval_length) {
    restart(decoder, mcu / decoder->interval_length);
  }
  while (decoder->passed < mcu) read_mcu(jpeg, decoder, NULL, false);
  read_mcu(jpeg, decoder, blocks, true);
}

// libjpeg asks for every MCU in turn, with no blocks in the rows that it skips.
static boolean decode_mcu(j_decompress_ptr jpeg, JBLOCKROW *blocks) {
  Decoder *decoder = jpeg->client_data;
  uint32_t mcu = decoder->requested++;
  if (blocks && mcu % jpeg->MCUs_per_row - decoder->first_column < decoder->columns) {
    require(jpeg, mcu / decoder->interval_length < decoder->intervals);
    seek_and_decode(jpeg, mcu, blocks);
  }
  return TRUE;
}

// Copies the scan without its markers, and without the zero that follows each 0xFF of data.
static void unstuff(j_decompress_ptr jpeg, Decoder *decoder) {
  const uint8_t *from = jpeg->src->next_input_byte, *end = from + jpeg->src->bytes_in_buffer;
  uint8_t *to = allocate(jpeg, (size_t)(end - from) + PADDING);
  uint32_t start_count = 0;
  decoder->starts = allocate(jpeg, (decoder->intervals + 1) * sizeof *decoder->starts);
  decoder->starts[start_count++] = to;
  for (int marker = 0; marker != JPEG_EOI;) {
    const uint8_t *escape = memchr(from, 0xFF, (size_t)(end - from));
    require(jpeg, escape && escape + 1 < end);
    memcpy(to, from, (size_t)(escape - from));
    to += escape - from;
    marker = escape[1];
    from = escape + 2;
    if (marker == 0) {
      *to++ = 0xFF;
    } else {
      int expected =
          start_count < decoder->intervals ? JPEG_RST0 + (int)((start_count - 1) % 8) : JPEG_EOI;
      require(jpeg, marker == expected);
      decoder->starts[start_count++] = to;
    }
  }
  memset(to, 0, PADDING);
}

void take_over_huffman(j_decompress_ptr jpeg, uint32_t first_column, uint32_t columns) {
  Decoder *decoder = jpeg->client_data = allocate(jpeg, sizeof *decoder);
  uint32_t mcus = jpeg->MCUs_per_row * jpeg->MCU_rows_in_scan;
  decoder->interval_length = jpeg->restart_interval ? jpeg->restart_interval : mcus;
  decoder->intervals = (mcus + decoder->interval_length - 1) / decoder->interval_length;
  decoder->first_column = first_column;
  decoder->columns = columns;
  decoder->requested = 0;
  for (int number = 0; number < NUM_HUFF_TBLS; number++) {
    decoder->tables[0][number].source = decoder->tables[1][number].source = NULL;
  }
  for (int i = 0; i < jpeg->blocks_in_MCU; i++) {
    const jpeg_component_info *colour = jpeg->cur_comp_info[jpeg->MCU_membership[i]];
    int dc = colour->dc_tbl_no, ac = colour->ac_tbl_no;
    decoder->dc[i] = prepare_table(&decoder->tables[0][dc], jpeg->dc_huff_tbl_ptrs[dc], true);
    decoder->ac[i] = prepare_table(&decoder->tables[1][ac], jpeg->ac_huff_tbl_ptrs[ac], false);
  }
  unstuff(jpeg, decoder);
  restart(decoder, 0);
  ((EntropyDecoder *)jpeg->entropy)->decode_mcu = decode_mcu;
}
