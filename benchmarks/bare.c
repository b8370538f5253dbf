// The bare loops that benchmarks/bare.py races: what this machine can do with no lease, check or Python.
// Each moves `count` spans of `size` bytes, whose addresses it is given.
#define _GNU_SOURCE
#include <fcntl.h>
#include <immintrin.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum { kSlots = 8, kSlotBytes = 256 << 10, kBatchBytes = 1 << 20, kBatchSpans = 1024 };

typedef struct {
  char** spans;
  uint64_t count, size, done;
} Cursor;

typedef struct {
  _Alignas(2048) _Atomic uint64_t filled;
  _Alignas(2048) _Atomic uint64_t drained;
  _Alignas(4096) char slots[kSlots][kSlotBytes];
} Ring;

const uint64_t ring_bytes = sizeof(Ring);

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static uint64_t left(const Cursor* cursor) { return cursor->count * cursor->size - cursor->done; }

static struct iovec next(Cursor* cursor, uint64_t at_most) {
  const uint64_t offset = cursor->done % cursor->size, size = least(cursor->size - offset, at_most);
  const struct iovec span = {cursor->spans[cursor->done / cursor->size] + offset, size};
  cursor->done += size;
  return span;
}

// Copies with stores that bypass the cache. `to` and `size` are multiples of 32.
static void stream(char* to, const char* from, uint64_t size) {
  for (uint64_t at = 0; at < size; at += 32) {
    _mm256_stream_si256((__m256i*)(to + at), _mm256_loadu_si256((const __m256i*)(from + at)));
  }
}

void fill_ring(Ring* ring, char** spans, uint64_t count, uint64_t size) {
  for (Cursor from = {spans, count, size, 0}; left(&from); ++ring->filled) {
    while (ring->filled - ring->drained == kSlots) _mm_pause();
    for (uint64_t at = 0; at < kSlotBytes && left(&from);) {
      const struct iovec span = next(&from, kSlotBytes - at);
      memcpy(ring->slots[ring->filled % kSlots] + at, span.iov_base, span.iov_len);
      at += span.iov_len;
    }
  }
}

void drain_ring(Ring* ring, char** spans, uint64_t count, uint64_t size) {
  for (Cursor to = {spans, count, size, 0}; left(&to); ++ring->drained) {
    while (ring->filled == ring->drained) _mm_pause();
    for (uint64_t at = 0; at < kSlotBytes && left(&to);) {
      const struct iovec span = next(&to, kSlotBytes - at);
      stream(span.iov_base, ring->slots[ring->drained % kSlots] + at, span.iov_len);
      at += span.iov_len;
    }
    _mm_sfence();
  }
}

typedef struct {
  Cursor from, to;
  uint64_t end;
} Share;

static void* copy_share(void* argument) {
  for (Share* share = argument; share->from.done < share->end;) {
    const struct iovec from = next(&share->from, share->end - share->from.done);
    stream(next(&share->to, from.iov_len).iov_base, from.iov_base, from.iov_len);
  }
  _mm_sfence();
  return NULL;
}

// Copies within one address space, on two threads.
void copy(char** from, char** to, uint64_t count, uint64_t size) {
  const uint64_t half = count * size / 2;
  Share first = {{from, count, size, 0}, {to, count, size, 0}, half};
  Share second = {{from, count, size, half}, {to, count, size, half}, 2 * half};
  pthread_t other;
  pthread_create(&other, NULL, copy_share, &second);
  copy_share(&first);
  pthread_join(other, NULL);
}

static int batch(Cursor cursor, struct iovec* spans) {
  int count = 0;
  for (uint64_t room = kBatchBytes; room && left(&cursor) && count < kBatchSpans; ++count) {
    spans[count] = next(&cursor, room);
    room -= spans[count].iov_len;
  }
  return count;
}

// Sends without copying, through a pipe. Returns 0, or -1 if a call failed.
int splice_out(int socket, int pipe_out, int pipe_in, char** spans, uint64_t count, uint64_t size) {
  struct iovec some[kBatchSpans];
  for (Cursor from = {spans, count, size, 0}; left(&from);) {
    ssize_t queued = vmsplice(pipe_in, some, batch(from, some), 0);
    if (queued <= 0) return -1;
    from.done += queued;
    for (ssize_t sent; queued; queued -= sent) {
      if ((sent = splice(pipe_out, NULL, socket, NULL, queued, 0)) <= 0) return -1;
    }
  }
  return 0;
}

int receive(int socket, char** spans, uint64_t count, uint64_t size) {
  struct iovec some[kBatchSpans];
  for (Cursor to = {spans, count, size, 0}; left(&to);) {
    const ssize_t received = readv(socket, some, batch(to, some));
    if (received <= 0) return -1;
    to.done += received;
  }
  return 0;
}
