#include "order.h"

namespace ascend_kv {
namespace {

// Plain copies share their message, under a count that ThreadSanitizer cannot see.
Error deep_copy(const Error& error) { return {error.fault, error.what()}; }

}  // namespace

void Order::supply(Span chunk) {
  const std::lock_guard lock(mutex_);
  supplied_.push_back(chunk);
  changed_.notify_all();
}

bool Order::has_delivered(size_t count) {
  const std::lock_guard lock(mutex_);
  return delivered_ >= count;
}

bool Order::await_delivery(size_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return delivered_ >= count || has_ended_; });
  return delivered_ >= count;
}

void Order::stop(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!error_) error_ = deep_copy(error);
  is_stopped_ = true;
  changed_.notify_all();
}

Span Order::await_chunk(const Socket& reader, const StallGuard& guard) {
  std::unique_lock lock(mutex_);
  const auto can_go_on = [this] { return error_ || supplied_.size() > delivered_; };
  while (!changed_.wait_for(lock, std::chrono::milliseconds(kPollIntervalMs), can_go_on)) {
    if (reader.readable(0)) throw Error(Fault::Peer, "the peer closed the connection");
    guard.throw_if_stopped_or_stalled();
  }
  if (error_) throw deep_copy(*error_);
  return supplied_[delivered_];
}

void Order::note_delivery() {
  const std::lock_guard lock(mutex_);
  ++delivered_;
  changed_.notify_all();
}

void Order::end() {
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  changed_.notify_all();
}

}  // namespace ascend_kv
