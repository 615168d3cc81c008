// A cache of decoded images, keyed by their encoded bytes.
//
// Nothing is dropped to make room: each epoch visits every image once, so none is worth more than
// another. That also lets pixels be read with no lock held.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { BUCKETS = 1 << 18, WORDS_HASHED = 64 };

typedef struct Entry {
  struct Entry *next;
  Pixels by_form[FORMS];
  uint64_t hash;
  size_t size;
  uint8_t content[];
} Entry;

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static Entry *buckets[BUCKETS];
static size_t holders, bytes_used;

// Hashes a sample of words from all over the file. A match is then compared in full.
static uint64_t hash_of(Bytes content) {
  uint64_t hash = content.size, word;
  for (size_t i = 0; content.size >= sizeof word && i <= WORDS_HASHED; i++) {
    memcpy(&word, content.data + (content.size - sizeof word) * i / WORDS_HASHED, sizeof word);
    hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
    hash ^= hash >> 32;
  }
  return hash;
}

static Entry *find_entry(Bytes content, uint64_t hash) {
  Entry *entry = buckets[hash % BUCKETS];
  while (entry && (entry->hash != hash || entry->size != content.size ||
                   memcmp(entry->content, content.data, content.size) != 0)) {
    entry = entry->next;
  }
  return entry;
}

static Entry *insert_entry(Bytes content, uint64_t hash) {
  Entry *entry = malloc(sizeof *entry + content.size);
  if (!entry) return NULL;
  *entry = (Entry){.next = buckets[hash % BUCKETS], .hash = hash, .size = content.size};
  memcpy(entry->content, content.data, content.size);
  bytes_used += sizeof *entry + content.size;
  return buckets[hash % BUCKETS] = entry;
}

void cache_hold(void) {
  pthread_rwlock_wrlock(&lock);
  holders++;
  pthread_rwlock_unlock(&lock);
}

void cache_release(void) {
  pthread_rwlock_wrlock(&lock);
  if (--holders == 0 && bytes_used) {
    for (size_t i = 0; i < BUCKETS; i++) {
      for (Entry *entry; (entry = buckets[i]); free(entry)) {
        buckets[i] = entry->next;
        for (int n = 0; n < FORMS; n++) free(entry->by_form[n].owned);
      }
    }
    bytes_used = 0;
  }
  pthread_rwlock_unlock(&lock);
}

bool cache_find(Bytes content, int form, Pixels *result) {
  uint64_t hash = hash_of(content);
  pthread_rwlock_rdlock(&lock);
  const Entry *entry = find_entry(content, hash);
  bool is_found = entry && entry->by_form[form].owned;
  if (is_found) {
    *result = entry->by_form[form];
    result->owned = NULL;
  }
  pthread_rwlock_unlock(&lock);
  return is_found;
}

bool cache_has_room(size_t more, size_t cache_bytes) {
  pthread_rwlock_rdlock(&lock);
  bool has_room = bytes_used + more <= cache_bytes;
  pthread_rwlock_unlock(&lock);
  return has_room;
}

// The pixels must be contiguous rows. Each thread may exceed the budget by one image.
void cache_store(Bytes content, int form, Pixels pixels, size_t cache_bytes) {
  size_t size = (size_t)pixels.height * (size_t)pixels.stride;
  if (!cache_has_room(content.size + size, cache_bytes) || !(pixels.owned = malloc(size))) return;
  pixels.first = memcpy(pixels.owned, pixels.first, size);
  uint64_t hash = hash_of(content);
  pthread_rwlock_wrlock(&lock);
  Entry *entry = find_entry(content, hash);
  if (!entry) entry = insert_entry(content, hash);
  if (entry && !entry->by_form[form].owned) {
    entry->by_form[form] = pixels;
    bytes_used += size;
  } else {
    free(pixels.owned);
  }
  pthread_rwlock_unlock(&lock);
}
