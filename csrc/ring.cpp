#include "ring.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>

#include "copy.h"
#include "streaming.h"

namespace ascend_kv {
namespace {

// Small enough to stay in the caches between the two copies.
constexpr uint32_t kSlots = 8;
constexpr uint64_t kSlotBytes = 256 << 10;
constexpr uint64_t kHeaderBytes = 4096;
// About two slots' time. A longer spin would only keep the other end off a busy core.
constexpr std::chrono::microseconds kSpin{40};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

// Counts slots. One end raises it and the other waits on it.
struct alignas(128) Ring::Counter {
  std::atomic<uint32_t> value, has_sleeper;

  void publish(uint32_t count) {
    value.store(count);
    if (has_sleeper.load()) syscall(SYS_futex, &value, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  void wait_while(uint32_t count, const Socket& peer, Patience& patience) {
    const auto spin_until = Clock::now() + kSpin;
    while (value.load() == count && Clock::now() < spin_until) relax();
    while (value.load() == count) {
      const timespec nap{0, kNapMs * 1000 * 1000};
      has_sleeper.store(1);
      syscall(SYS_futex, &value, FUTEX_WAIT, count, &nap, nullptr, 0);
      has_sleeper.store(0);
      if (value.load() != count) break;
      if (peer.readable(0) && value.load() == count)
        throw Error(Fault::Peer, "the peer closed the connection");
      patience.waited();
    }
    if (value.load() - count > kSlots) throw Error(Fault::Protocol, "the peer has overwritten the ring");
    patience.require_wanted();
    patience.progressed();
  }
};

const uint64_t Ring::kBytes = kHeaderBytes + kSlots * kSlotBytes;

Ring::Ring(const Fd& file)
    : mapping_(file, Access::ReadWrite),
      filled_(reinterpret_cast<Counter*>(mapping_.data())),
      drained_(filled_ + 1) {
  if (mapping_.size() != kBytes) throw Error(Fault::Protocol, "the peer's ring has another size");
}

void Ring::send(Walk& walk, const Socket& peer, Patience& patience) {
  while (walk.remaining()) {
    drained_->wait_while(position_ - kSlots, peer, patience);
    gather(walk, slot(), std::min(walk.remaining(), kSlotBytes));
    filled_->publish(++position_);
  }
}

void Ring::receive(Walk& walk, const Socket& peer, Patience& patience) {
  const bool streaming = walk.remaining() >= kStreamingFrom;
  while (walk.remaining()) {
    filled_->wait_while(position_, peer, patience);
    scatter(slot(), walk, std::min(walk.remaining(), kSlotBytes), streaming);
    drained_->publish(++position_);
  }
}

std::byte* Ring::slot() const { return mapping_.data() + kHeaderBytes + position_ % kSlots * kSlotBytes; }

}  // namespace ascend_kv
