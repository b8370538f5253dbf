// Copies a selection's bytes within one address space.
#pragma once

#include <atomic>

#include "selection.h"

namespace ascend_kv {

// Packs the cursor's next `size` bytes into a buffer. Plain stores keep the buffer in the CPU's caches.
void gather(Cursor& from, std::byte* to, uint64_t size);

// Copies a buffer into the cursor's next `size` bytes.
void scatter(const std::byte* from, Cursor& to, uint64_t size, bool streaming);

// Copies bytes that may be mapped from a file. Returns false, where a plain read would raise SIGBUS, if the
// file has been truncated.
bool read_mapped(Span from, std::byte* to);

// Returns the size of a plan in bytes. Throws unless both sides are in bounds and equally long.
uint64_t measure(const Plan& plan, const Regions& from, const Regions& to);

// Runs a whole plan on up to `threads` threads, and throws early once `stop` is set.
void copy(const Plan& plan, const Regions& from, const Regions& to, unsigned threads,
          const std::atomic<bool>& stop);

}  // namespace ascend_kv
