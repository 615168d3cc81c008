/* Preloaded, this delays every pread of a file whose path holds "/slow-N/" by N milliseconds.
   TensorFlow reads with pread, and Python does not, so only the input pipeline is slowed. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pread(int file, void *buffer, size_t count, off_t offset) {
  char link[32], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  const char *mark = readlink(link, path, sizeof path - 1) > 0 ? strstr(path, "/slow-") : NULL;
  if (mark) usleep(1000 * atoi(mark + 6));
  return syscall(SYS_pread64, file, buffer, count, offset);
}

ssize_t pread64(int file, void *buffer, size_t count, off64_t offset) {
  return pread(file, buffer, count, offset);
}
