// Moving a selection's bytes inside one address space.
#pragma once

#include <atomic>

#include "selection.h"

namespace ascend_kv {

// Packs the next `size` bytes of a walk into a buffer that stays in the CPU's caches.
void gather(Walk& from, std::byte* to, uint64_t size);

// Spreads a buffer over the next `size` bytes of a walk.
void scatter(const std::byte* from, Walk& to, uint64_t size, bool streaming);

// The size of a plan in bytes. Throws unless both sides are in bounds and equally long.
uint64_t measure(const Plan& plan, const Regions& from, const Regions& to);

// Carries out a whole plan on up to `threads` threads, and throws early once `stop` is set.
void copy(const Plan& plan, const Regions& from, const Regions& to, unsigned threads,
          const std::atomic<bool>& stop);

}  // namespace ascend_kv
