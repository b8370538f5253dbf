// Socket I/O for the data path.
#pragma once

#include <sys/uio.h>

#include <string>
#include <vector>

#include "fd.h"
#include "selection.h"
#include "stall_guard.h"

namespace ascend_kv {

// A list of spans to send or receive, in the form that vectored system calls take.
class Batch {
 public:
  Batch() = default;
  Batch(const void* data, uint64_t size) { add(data, size); }

  void add(const void* data, uint64_t size);
  void fill(Cursor& cursor);
  // Drops the first `bytes` bytes. A system call may stop anywhere, even within a span.
  void consume(uint64_t bytes);

  iovec* spans() { return spans_.data() + first_; }
  size_t count() const { return spans_.size() - first_; }
  uint64_t bytes() const { return bytes_; }

 private:
  std::vector<iovec> spans_;
  size_t first_ = 0;
  uint64_t bytes_ = 0;
};

// A connected stream socket, TCP or Unix. A StallGuard bounds the waits of every send and receive.
class Socket {
 public:
  explicit Socket(Fd fd);
  // `host` is a numeric address, or with port 0 the name of an abstract Unix socket.
  static Socket connect(const std::string& host, uint16_t port, StallGuard& guard);

  int fd() const { return fd_.get(); }
  bool is_local() const { return local_; }
  // Returns whether data or the end of the stream can be read within that time.
  bool readable(int within_ms) const;
  // Waits for that without a deadline. If it `spins`, it polls for a moment before it sleeps.
  void await_readable(bool spins) const;
  void shut_down() const;

  void send(Batch batch, StallGuard& guard);
  // Sends `head`, then the cursor's remaining bytes. Large spans are spliced instead of copied.
  void send(Batch head, Cursor& cursor, StallGuard& guard);
  void receive(void* data, uint64_t size, StallGuard& guard);
  void receive(Cursor& cursor, StallGuard& guard);

  void send_file(const Fd& file, StallGuard& guard);
  Fd receive_file(StallGuard& guard);

 private:
  void send_all(Batch& batch, StallGuard& guard);
  void receive_all(Batch& batch, StallGuard& guard);
  void splice_while_possible(Batch& batch, StallGuard& guard);

  Fd fd_;
  bool local_;
  Fd pipe_in_, pipe_out_;
};

}  // namespace ascend_kv
