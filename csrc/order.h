// A packed read on the owner's side, where the packer in Python meets the connection's thread.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "protocol.h"

namespace ascend_kv {

// A reader's request for chunks that the store must gather. The packer supplies each in a buffer, which it
// leaves alone until the chunk has been delivered or the order has ended.
class Order {
 public:
  Order(const Key& lease_key, std::vector<Selection> wanted) : key(lease_key), chunks(std::move(wanted)) {}

  // For the packer.
  void supply(Span chunk);
  bool has_delivered(size_t count);
  // Waits until `count` chunks have been delivered, or the order has ended. Returns whether they were.
  bool await_delivery(size_t count);
  // Makes the order end soon. The reader gets the first such error, unless a chunk is under way.
  void stop(const Error& error);

  // For the connection's thread.
  const std::atomic<bool>& is_stopped() const { return is_stopped_; }
  Span await_chunk(const Socket& reader, const StallGuard& guard);
  void note_delivery();
  void end();

  const Key key;
  const std::vector<Selection> chunks;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Span> supplied_;
  size_t delivered_ = 0;
  bool has_ended_ = false;
  std::optional<Error> error_;
  std::atomic<bool> is_stopped_{false};
};

}  // namespace ascend_kv
