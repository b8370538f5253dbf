#pragma once

#include <atomic>
#include <chrono>

#include "error.h"

namespace ascend_kv {

using Clock = std::chrono::steady_clock;

// The time as Python's time.monotonic() gives it.
inline double monotonic_s() { return std::chrono::duration<double>(Clock::now().time_since_epoch()).count(); }

// The longest that a transfer sleeps between two checks of its StallGuard.
inline constexpr int kPollIntervalMs = 50;

// Aborts a transfer when no bytes have moved for `stall_s`, or when `stop` is set. A slow transfer that keeps
// moving has no time limit.
class StallGuard {
 public:
  StallGuard(double stall_s, const std::atomic<bool>& stop, Fault stop_fault)
      : stall_(stall_s), stop_(stop), stop_fault_(stop_fault) {}

  // Call it before moving bytes, not after: a reader that has its last byte may release the lease at once.
  void throw_if_stopped() const {
    if (!stop_.load(std::memory_order_relaxed)) return;
    throw Error(stop_fault_, stop_fault_ == Fault::Lease ? "the lease has ended" : "the link was closed");
  }

  void record_progress() { last_progress_ = Clock::now(); }

  void throw_if_stopped_or_stalled() const {
    throw_if_stopped();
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
