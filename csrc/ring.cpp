#include "ring.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>

#include "copy.h"
#include "streaming.h"

namespace ascend_kv {
namespace {

// The ring is small enough to stay in the CPU's caches between the sender's copy and the receiver's.
constexpr uint32_t kSlots = 8;
constexpr uint64_t kSlotBytes = 256 << 10;
constexpr uint64_t kHeaderBytes = 4096;
// About the time to copy two slots. A longer spin would only keep the other end off a busy core.
constexpr std::chrono::microseconds kSpin{40};

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

// A count of slots in shared memory. One end increments it and the other waits on it.
struct alignas(128) Ring::Counter {
  std::atomic<uint32_t> value, has_sleeper;

  void publish(uint32_t count) {
    value.store(count);
    if (has_sleeper.load()) syscall(SYS_futex, &value, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  void wait_while(uint32_t count, const Socket& peer, StallGuard& guard) {
    const auto spin_until = Clock::now() + kSpin;
    while (value.load() == count && Clock::now() < spin_until) cpu_relax();
    while (value.load() == count) {
      const timespec interval{0, kPollIntervalMs * 1000 * 1000};
      has_sleeper.store(1);
      syscall(SYS_futex, &value, FUTEX_WAIT, count, &interval, nullptr, 0);
      has_sleeper.store(0);
      if (value.load() != count) break;
      if (peer.readable(0) && value.load() == count)
        throw Error(Fault::Peer, "the peer closed the connection");
      guard.throw_if_stopped_or_stalled();
    }
    if (value.load() - count > kSlots) throw Error(Fault::Protocol, "the peer has overwritten the ring");
    guard.throw_if_stopped();
    guard.record_progress();
  }
};

const uint64_t Ring::kBytes = kHeaderBytes + kSlots * kSlotBytes;

Ring::Ring(const Fd& file)
    : mapping_(file, Access::ReadWrite),
      filled_(reinterpret_cast<Counter*>(mapping_.data())),
      drained_(filled_ + 1) {
  if (mapping_.size() != kBytes) throw Error(Fault::Protocol, "the peer's ring has another size");
}

void Ring::send(Cursor& cursor, const Socket& peer, StallGuard& guard) {
  while (cursor.remaining()) {
    drained_->wait_while(position_ - kSlots, peer, guard);
    gather(cursor, slot(), std::min(cursor.remaining(), kSlotBytes));
    filled_->publish(++position_);
  }
}

void Ring::receive(Cursor& cursor, const Socket& peer, StallGuard& guard) {
  const bool streaming = cursor.remaining() >= kStreamingFrom;
  while (cursor.remaining()) {
    filled_->wait_while(position_, peer, guard);
    scatter(slot(), cursor, std::min(cursor.remaining(), kSlotBytes), streaming);
    drained_->publish(++position_);
  }
}

std::byte* Ring::slot() const { return mapping_.data() + kHeaderBytes + position_ % kSlots * kSlotBytes; }

}  // namespace ascend_kv
