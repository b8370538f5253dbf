// A connected stream socket, TCP or Unix, on which every wait is bounded.
#pragma once

#include <sys/uio.h>

#include <string>
#include <vector>

#include "fd.h"
#include "patience.h"
#include "selection.h"

namespace ascend_kv {

// The next spans of a walk, in the form that vectored system calls take.
class Batch {
 public:
  Batch() = default;
  Batch(const void* data, uint64_t size) { add(data, size); }

  void add(const void* data, uint64_t size);
  void fill(Walk& walk);
  // The kernel may stop anywhere, so resume from the byte count that it returned.
  void consume(uint64_t bytes);

  iovec* spans() { return spans_.data() + first_; }
  size_t count() const { return spans_.size() - first_; }
  uint64_t bytes() const { return bytes_; }

 private:
  std::vector<iovec> spans_;
  size_t first_ = 0;
  uint64_t bytes_ = 0;
};

class Socket {
 public:
  explicit Socket(Fd fd);
  // `host` is a numeric address, or with port 0 the name of an abstract Unix socket.
  static Socket connect(const std::string& host, uint16_t port, Patience& patience);

  int fd() const { return fd_.get(); }
  bool is_local() const { return local_; }
  // Whether anything, the end of the stream included, can be read within that time.
  bool readable(int within_ms) const;
  void shut_down() const;

  void send(Batch batch, Patience& patience);
  // Sends `head`, then all of the walk. Large spans leave as references to their pages.
  void send(Batch head, Walk& walk, Patience& patience);
  void receive(void* data, uint64_t size, Patience& patience);
  void receive(Walk& walk, Patience& patience);

  void send_file(const Fd& file, Patience& patience);
  Fd receive_file(Patience& patience);

 private:
  void send_all(Batch& batch, Patience& patience);
  void receive_all(Batch& batch, Patience& patience);
  void splice_while_possible(Batch& batch, Patience& patience);

  Fd fd_;
  bool local_;
  Fd pipe_in_, pipe_out_;
};

}  // namespace ascend_kv
