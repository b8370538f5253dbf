// The same-host data path for caches that are not in shared memory.
#pragma once

#include <atomic>

#include "shared_memory.h"
#include "socket.h"

namespace ascend_kv {

// A one-way ring buffer in shared memory: the server fills slots while the reader drains them. Each end keeps
// its position in private memory, so nothing that the other end writes can move it outside the ring.
class Ring {
 public:
  static const uint64_t kBytes;

  explicit Ring(const Fd& file);

  // `peer` carries no data during the transfer. It becomes readable only when the other end has gone.
  void send(Cursor& cursor, const Socket& peer, StallGuard& guard);
  void receive(Cursor& cursor, const Socket& peer, StallGuard& guard);

 private:
  struct Counter;

  std::byte* slot() const;

  Mapping mapping_;
  Counter* filled_;
  Counter* drained_;
  uint32_t position_ = 0;
};

}  // namespace ascend_kv
