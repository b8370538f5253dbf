#include "copy.h"

#include <sys/uio.h>
#include <unistd.h>

#include <cstring>

#include "error.h"
#include "parallel.h"
#include "streaming.h"

namespace ascend_kv {
namespace {

// Threads take the next chunk when they are free, so a descheduled thread delays the copy by only one chunk.
constexpr uint64_t kChunk = 1 << 20;
// A span this short ends before the hardware prefetcher has detected the access pattern.
constexpr uint64_t kShortSpan = 4096;

void write_spans(const std::byte* from, Cursor& to, uint64_t size, bool streaming, const std::byte* ahead) {
  while (size) {
    const Span span = to.next(size);
    if (streaming) {
      streaming_copy(span.data, from, span.size, ahead);
    } else {
      std::memcpy(span.data, from, span.size);
    }
    from += span.size;
    ahead += span.size;
    size -= span.size;
  }
}

// Hardware prefetchers cannot guess where the next block lies.
Span next_and_prefetch(Cursor& cursor, uint64_t at_most) {
  const Span span = cursor.next(at_most);
  if (cursor.remaining()) {
    const std::byte* upcoming = cursor.position();
    for (int line = 0; line < 4; ++line) __builtin_prefetch(upcoming + 64 * line);
  }
  return span;
}

void copy_while_prefetching(std::byte* to, Span from, const std::byte* ahead) {
  uint64_t at = 0;
  for (; at + 64 <= from.size; at += 64) {
    __builtin_prefetch(ahead + at);
    std::memcpy(to + at, from.data + at, 64);
  }
  std::memcpy(to + at, from.data + at, from.size - at);
}

}  // namespace

void gather(Cursor& from, std::byte* to, uint64_t size) {
  // Prefetches a few short spans ahead, so that their addresses are in the TLB when they are needed.
  Cursor lookahead = from;
  for (int lead = 0; lead < 3 && lookahead.remaining(); ++lead) lookahead.next(kShortSpan);
  while (size) {
    const Span span = next_and_prefetch(from, size);
    if (span.size <= kShortSpan && from.remaining()) {
      if (lookahead.remaining()) __builtin_prefetch(lookahead.next(kShortSpan).data);
      copy_while_prefetching(to, span, from.position());
    } else {
      std::memcpy(to, span.data, span.size);
    }
    to += span.size;
    size -= span.size;
  }
}

void scatter(const std::byte* from, Cursor& to, uint64_t size, bool streaming) {
  write_spans(from, to, size, streaming, from);
  if (streaming) streaming_fence();
}

bool read_mapped(Span from, std::byte* to) {
  // The kernel may stop early, at its size limit or just before the first missing page.
  for (uint64_t done = 0; done < from.size;) {
    const iovec source{from.data + done, from.size - done}, target{to + done, from.size - done};
    const ssize_t moved = process_vm_readv(getpid(), &target, 1, &source, 1, 0);
    if (moved < 0 && errno == EFAULT) return false;
    // Some sandboxes forbid this call, even on the caller's own memory.
    if (moved <= 0) std::memcpy(target.iov_base, source.iov_base, source.iov_len);
    done += moved > 0 ? static_cast<uint64_t>(moved) : source.iov_len;
  }
  return true;
}

uint64_t measure(const Plan& plan, const Regions& from, const Regions& to) {
  const uint64_t size = measure(plan.source, from);
  if (size != measure(plan.destination, to)) throw Error(Fault::Block, "the plan's two sides differ in size");
  return size;
}

void copy(const Plan& plan, const Regions& from, const Regions& to, unsigned threads,
          const std::atomic<bool>& stop) {
  const uint64_t size = measure(plan, from, to);
  const bool streaming = size >= kStreamingFrom;
  std::atomic<uint64_t> taken{0};
  in_parallel(threads_for(size, threads), [&](unsigned) {
    for (uint64_t begin; (begin = taken.fetch_add(kChunk)) < size;) {
      if (stop.load(std::memory_order_relaxed)) throw Error(Fault::Closed, "the link was closed");
      const Range chunk{begin, std::min(begin + kChunk, size)};
      Cursor source(plan.source, from, chunk), destination(plan.destination, to, chunk);
      while (source.remaining()) {
        const Span span = next_and_prefetch(source, kChunk);
        const bool looks_ahead = span.size <= kShortSpan && source.remaining();
        write_spans(span.data, destination, span.size, streaming,
                    looks_ahead ? source.position() : span.data);
      }
      if (streaming) streaming_fence();
    }
  });
}

}  // namespace ascend_kv
