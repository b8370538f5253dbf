#pragma once

#include <atomic>
#include <chrono>

#include "error.h"

namespace ascend_kv {

using Clock = std::chrono::steady_clock;

// No transfer sleeps longer than this before it looks at its Patience again.
inline constexpr int kNapMs = 50;

// Ends a transfer that has stalled, or whose reason to run has gone. A slow one may take any time.
class Patience {
 public:
  Patience(double stall_s, const std::atomic<bool>& stop, Fault stop_fault)
      : stall_(stall_s), stop_(stop), stop_fault_(stop_fault) {}

  // Call before moving bytes, not after: a reader that has its last byte may release the lease at once.
  void require_wanted() const {
    if (!stop_.load(std::memory_order_relaxed)) return;
    throw Error(stop_fault_, stop_fault_ == Fault::Lease ? "the lease has ended" : "the link was closed");
  }

  void progressed() { last_progress_ = Clock::now(); }

  void waited() const {
    require_wanted();
    if (Clock::now() - last_progress_ <= stall_) return;
    const auto stall_ms = std::chrono::duration_cast<std::chrono::milliseconds>(stall_).count();
    throw Error(Fault::Deadline, "timed out: no data moved for " + std::to_string(stall_ms) + " ms");
  }

 private:
  std::chrono::duration<double> stall_;
  const std::atomic<bool>& stop_;
  Fault stop_fault_;
  Clock::time_point last_progress_ = Clock::now();
};

}  // namespace ascend_kv
