#include "copy.h"

#include <cstring>

#include "error.h"
#include "parallel.h"
#include "streaming.h"

namespace ascend_kv {
namespace {

// Threads take chunks as they come free, so one that has lost its core delays little.
constexpr uint64_t kChunk = 1 << 20;
// A shorter span is over before the hardware prefetcher has found its stride.
constexpr uint64_t kShortSpan = 4096;

void put(const std::byte* from, Walk& to, uint64_t size, bool streaming, const std::byte* ahead) {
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
Span next_and_prefetch(Walk& walk, uint64_t at_most) {
  const Span span = walk.next(at_most);
  if (walk.remaining()) {
    const std::byte* upcoming = walk.position();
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

void gather(Walk& from, std::byte* to, uint64_t size) {
  // Runs a few short spans ahead, so that their addresses are translated by the time that they are needed.
  Walk scout = from;
  for (int lead = 0; lead < 3 && scout.remaining(); ++lead) scout.next(kShortSpan);
  while (size) {
    const Span span = next_and_prefetch(from, size);
    if (span.size <= kShortSpan && from.remaining()) {
      if (scout.remaining()) __builtin_prefetch(scout.next(kShortSpan).data);
      copy_while_prefetching(to, span, from.position());
    } else {
      std::memcpy(to, span.data, span.size);
    }
    to += span.size;
    size -= span.size;
  }
}

void scatter(const std::byte* from, Walk& to, uint64_t size, bool streaming) {
  put(from, to, size, streaming, from);
  if (streaming) streaming_fence();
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
      Walk source(plan.source, from, chunk), destination(plan.destination, to, chunk);
      while (source.remaining()) {
        const Span span = next_and_prefetch(source, kChunk);
        const bool looks_ahead = span.size <= kShortSpan && source.remaining();
        put(span.data, destination, span.size, streaming, looks_ahead ? source.position() : span.data);
      }
      if (streaming) streaming_fence();
    }
  });
}

}  // namespace ascend_kv
