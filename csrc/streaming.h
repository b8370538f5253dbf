// Copies whose stores bypass the CPU's caches, so that the destination is not read first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ascend_kv {

// Below this size a transfer fits in the caches, where plain stores are faster.
inline constexpr uint64_t kStreamingFrom = 1 << 20;

// Copies `size` bytes, and prefetches as many from `ahead`, which need not be readable. Other threads may not
// see the bytes until this one has called streaming_fence().
void streaming_copy(std::byte* to, const std::byte* from, size_t size, const std::byte* ahead);
void streaming_fence();

}  // namespace ascend_kv
