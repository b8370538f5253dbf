// A one-way pipeline in shared memory: the owner of a cache fills slots while its reader drains them.
#pragma once

#include <atomic>

#include "shared_memory.h"
#include "socket.h"

namespace ascend_kv {

// Each end keeps its own position, so whatever the other writes here, it stays inside the ring.
class Ring {
 public:
  static const uint64_t kBytes;

  explicit Ring(const Fd& file);

  // `peer` carries nothing meanwhile; it turns readable when the other end has gone.
  void send(Walk& walk, const Socket& peer, Patience& patience);
  void receive(Walk& walk, const Socket& peer, Patience& patience);

 private:
  struct Counter;

  std::byte* slot() const;

  Mapping mapping_;
  Counter* filled_;
  Counter* drained_;
  uint32_t position_ = 0;
};

}  // namespace ascend_kv
