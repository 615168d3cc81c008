// Reading TFRecords from local files, each straight into its own string.
//
// TensorFlow's reader makes an iterator for each read, copies each record twice, and takes its
// checksum in software. For raw pixels, that is more work than all the rest.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier): for preadv2.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "kernel.h"

enum { HEADER_BYTES = 12, FOOTER_BYTES = 4, MAX_RECORDS_PER_READ = 256, MAX_THREADS = 1024 };
enum { MAX_READ_BYTES = 4 << 20, STACK_BYTES = 256 << 10 };

// The reads that the threads share. Each read covers neighbouring records.
typedef struct {
  const Record *records;
  // Where each read starts among the records, and where the last one ends.
  const size_t *read_starts;
  size_t reads;
  atomic_size_t next;
  atomic_int error;
  const Record *_Atomic failed;
} Job;

#if HAS_X86_VARIANTS
#include <immintrin.h>

enum { STRIPE = 1024 };

#define WITH_CRC static __attribute__((target("sse4.2,pclmul")))

WITH_CRC uint64_t crc_add_word(uint64_t crc, const uint8_t *data) {
  uint64_t word;
  memcpy(&word, data, sizeof word);
  return _mm_crc32_u64(crc, word);
}

// Returns the CRC after a further STRIPE of zeros. The factor is x^(8 * STRIPE - 33), modulo the
// CRC's polynomial.
WITH_CRC uint64_t crc_skip_stripe(uint64_t crc) {
  __m128i product =
      _mm_clmulepi64_si128(_mm_cvtsi64_si128((int64_t)crc), _mm_cvtsi64_si128(0x170076FA), 0);
  return _mm_crc32_u64(0, (uint64_t)_mm_cvtsi128_si64(product));
}

// Computes the CRC-32C over three stripes at once, since within one stripe each instruction must
// wait for the one before.
WITH_CRC uint32_t crc_of(const uint8_t *data, size_t size) {
  const size_t stripe = STRIPE;
  uint64_t crc = UINT32_MAX;
  for (; size >= 3 * stripe; size -= 3 * stripe, data += 3 * stripe) {
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < stripe; i += sizeof crc) {
      crc = crc_add_word(crc, data + i);
      second = crc_add_word(second, data + stripe + i);
      third = crc_add_word(third, data + 2 * stripe + i);
    }
    crc = crc_skip_stripe(crc_skip_stripe(crc) ^ second) ^ third;
  }
  for (; size >= sizeof crc; size -= sizeof crc, data += sizeof crc) crc = crc_add_word(crc, data);
  while (size--) crc = _mm_crc32_u8((uint32_t)crc, *data++);
  return ~(uint32_t)crc;
}

bool can_read_records(void) {
  __builtin_cpu_init();
  return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul");
}
#else
#define crc_of(data, size) ((void)(data), (uint32_t)(size))

bool can_read_records(void) { return false; }
#endif

// Compares with a checksum in the masked form that TFRecord files store.
static bool matches_checksum(const uint8_t *data, size_t size, const uint8_t *stored) {
  uint32_t crc = crc_of(data, size), masked = (crc >> 15 | crc << 17) + 0xA282EAD8U;
  return !memcmp(&masked, stored, sizeof masked);
}

static int read_in_full(int file, struct iovec *buffers, int count, off_t offset) {
  while (count) {
    ssize_t bytes_read = preadv(file, buffers, count, offset);
    if (bytes_read < 0 && errno == EINTR) continue;
    if (bytes_read <= 0) return bytes_read ? errno : DAMAGED_RECORD;
    offset += bytes_read;
    for (; count && (size_t)bytes_read >= buffers->iov_len; buffers++, count--)
      bytes_read -= (ssize_t)buffers->iov_len;
    if (count)
      *buffers = (struct iovec){(char *)buffers->iov_base + bytes_read,
                                buffers->iov_len - (size_t)bytes_read};
  }
  return 0;
}

// Reads consecutive records in one system call, and verifies them. Returns as read_records does.
static int read_neighbours(const Record *records, size_t count) {
  struct {
    uint8_t header[HEADER_BYTES], footer[FOOTER_BYTES];
  } frames[MAX_RECORDS_PER_READ];
  struct iovec buffers[3 * MAX_RECORDS_PER_READ];
  for (size_t i = 0; i < count; i++) {
    buffers[3 * i] = (struct iovec){frames[i].header, HEADER_BYTES};
    buffers[3 * i + 1] = (struct iovec){records[i].payload, records[i].size};
    buffers[3 * i + 2] = (struct iovec){frames[i].footer, FOOTER_BYTES};
  }
  int file = open(records->path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return errno;
  int error = read_in_full(file, buffers, 3 * (int)count, records->offset);
  close(file);
  for (size_t i = 0; !error && i < count; i++) {
    const uint64_t size = records[i].size;
    const uint8_t *header = frames[i].header;
    if (memcmp(header, &size, sizeof size) != 0 ||
        !matches_checksum(header, sizeof size, header + sizeof size) ||
        !matches_checksum(records[i].payload, size, frames[i].footer)) {
      error = DAMAGED_RECORD;
    }
  }
  return error;
}

static void *run_reads(void *shared) {
  Job *job = shared;
  for (size_t i; !job->error && (i = job->next++) < job->reads;) {
    const Record *first = job->records + job->read_starts[i];
    int no_error = 0, error = read_neighbours(first, job->read_starts[i + 1] - job->read_starts[i]);
    if (error && atomic_compare_exchange_strong(&job->error, &no_error, error)) job->failed = first;
  }
  return NULL;
}

static int compare_locations(const void *first, const void *second) {
  const Record *a = first, *b = second;
  if (a->path != b->path) return a->path < b->path ? -1 : 1;
  return (a->offset > b->offset) - (a->offset < b->offset);
}

// Returns whether a record can be fetched in the same read as the one before it.
static bool can_join_read(const Record *record, const Record *before) {
  return record->path == before->path &&
         record->offset == before->offset + (int64_t)before->size + HEADER_BYTES + FOOTER_BYTES &&
         record->offset / MAX_READ_BYTES == before->offset / MAX_READ_BYTES;
}

bool are_in_memory(Record *records, size_t count) {
  qsort(records, count, sizeof *records, compare_locations);
  bool are_cached = true;
  for (size_t i = 0; are_cached && i < count;) {
    const char *path = records[i].path;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    for (uint8_t byte; are_cached && i < count && records[i].path == path; i++) {
      off_t middle = records[i].offset + (off_t)records[i].size / 2;
      are_cached = preadv2(file, &(struct iovec){&byte, 1}, 1, middle, RWF_NOWAIT) == 1;
    }
    close(file);
  }
  return are_cached;
}

int read_records(Record *records, size_t count, size_t parallelism, const char **failed_path) {
  size_t *read_starts = malloc((count + 1) * sizeof *read_starts), reads = 0, started = 0;
  if (!read_starts) return ENOMEM;
  qsort(records, count, sizeof *records, compare_locations);
  for (size_t i = 0; i < count; i++) {
    if (!i || i - read_starts[reads - 1] == MAX_RECORDS_PER_READ ||
        !can_join_read(&records[i], &records[i - 1])) {
      read_starts[reads++] = i;
    }
  }
  read_starts[reads] = count;
  Job job = {.records = records, .read_starts = read_starts, .reads = reads};
  pthread_t threads[MAX_THREADS];
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  while (started + 1 < parallelism && started + 1 < reads && started < MAX_THREADS &&
         !pthread_create(&threads[started], &attributes, run_reads, &job)) {
    started++;
  }
  pthread_attr_destroy(&attributes);
  run_reads(&job);
  while (started) pthread_join(threads[--started], NULL);
  free(read_starts);
  if (job.error) *failed_path = job.failed->path;
  return job.error;
}
