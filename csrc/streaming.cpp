#include "streaming.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ascend_kv {
namespace {

constexpr size_t kLine = 64;

// A routine that copies whole cache lines to an aligned destination.
using Kernel = void (*)(std::byte* to, const std::byte* from, size_t size, const std::byte* ahead);

#if defined(__x86_64__)

__attribute__((target("avx512f"))) void copy_avx512(std::byte* to, const std::byte* from, size_t size,
                                                    const std::byte* ahead) {
  for (size_t at = 0; at < size; at += 64) {
    __builtin_prefetch(ahead + at);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

__attribute__((target("avx2"))) void copy_avx2(std::byte* to, const std::byte* from, size_t size,
                                               const std::byte* ahead) {
  for (size_t at = 0; at < size; at += kLine) {
    __builtin_prefetch(ahead + at);
    const auto* source = reinterpret_cast<const __m256i*>(from + at);
    const __m256i low = _mm256_loadu_si256(source), high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at) + 1, high);
  }
}

void copy_sse2(std::byte* to, const std::byte* from, size_t size, const std::byte* ahead) {
  for (size_t at = 0; at < size; at += 16) {
    __builtin_prefetch(ahead + at);
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
}

Kernel choose_kernel() {
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return copy_avx512;
  if (__builtin_cpu_supports("avx2")) return copy_avx2;
  return copy_sse2;
}

#elif defined(__aarch64__)

// STNP has no intrinsic.
void copy_neon(std::byte* to, const std::byte* from, size_t size, const std::byte* ahead) {
  for (size_t at = 0; at < size; at += kLine) {
    __builtin_prefetch(ahead + at);
    asm volatile(
        "ldp q0, q1, [%[from]]\n"
        "ldp q2, q3, [%[from], #32]\n"
        "stnp q0, q1, [%[to]]\n"
        "stnp q2, q3, [%[to], #32]\n"
        :
        : [to] "r"(to + at), [from] "r"(from + at)
        : "v0", "v1", "v2", "v3", "memory");
  }
}

Kernel choose_kernel() { return copy_neon; }

#else
#error "ascend_kv supports x86-64 and aarch64"
#endif

const Kernel kernel = choose_kernel();

}  // namespace

void streaming_copy(std::byte* to, const std::byte* from, size_t size, const std::byte* ahead) {
  if (size < 4 * kLine) {
    std::memcpy(to, from, size);
    return;
  }
  const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  const size_t body = (size - head) / kLine * kLine;
  const size_t tail = size - head - body;
  if (head) std::memcpy(to, from, head);
  kernel(to + head, from + head, body, ahead + head);
  if (tail) std::memcpy(to + head + body, from + head + body, tail);
}

void streaming_fence() {
#if defined(__x86_64__)
  _mm_sfence();
#else
  asm volatile("dmb ish" ::: "memory");
#endif
}

}  // namespace ascend_kv
