#include "socket.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <thread>

#include "copy.h"

namespace ascend_kv {
namespace {

constexpr size_t kBatchSpans = 1024;  // IOV_MAX
constexpr uint64_t kBatchBytes = 1 << 20;
// Pinning pages costs more than copying them for spans smaller than this.
constexpr uint64_t kSpliceFrom = 16 << 10;
// The kernel scatters spans smaller than this more slowly than we do from a buffer.
constexpr uint64_t kBufferBelow = 4 << 10;
constexpr uint64_t kBufferBytes = 256 << 10;
// Limits the unsent bytes that the kernel queues, but not the bytes in flight. A longer queue is sent from
// timers and acknowledgements, which on one host run on the reader's core. A short one keeps that work on the
// sending thread.
constexpr int kUnsentBytes = 16 << 10;
// How long to poll before sleeping: about the gap between two packets of a stream. The spin does not yield,
// because that would give another busy thread a whole time slice for each gap.
constexpr std::chrono::microseconds kSpin{20};

template <class Value>
void set_option(int fd, int level, int name, Value value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

bool is_ready(int fd, short event, int within_ms) {
  pollfd watched{fd, event, 0};
  return poll(&watched, 1, within_ms) > 0;
}

// Repeats a non-blocking system call until it moves some bytes, and returns how many. Between attempts it
// polls for `event`.
template <class Call>
uint64_t move_some(int fd, short event, StallGuard& guard, const Call& call) {
  guard.throw_if_stopped();
  for (const auto spin_until = Clock::now() + kSpin;;) {
    const ssize_t moved = call();
    if (moved > 0) {
      guard.record_progress();
      return static_cast<uint64_t>(moved);
    }
    if (moved == 0) throw Error(Fault::Peer, "the peer closed the connection");
    if (errno != EAGAIN && errno != EINTR) throw_errno(Fault::Peer, "the connection to the peer broke");
    // splice() can leave a part of a packet corked, which would count as unsent until the reader's
    // delayed acknowledgement, 40 ms later. Setting this option again sends it now.
    if (event == POLLOUT) set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    // Polling takes no lock, whereas repeating the call would lock the socket and delay incoming packets.
    while (!is_ready(fd, event, Clock::now() < spin_until ? 0 : kPollIntervalMs))
      guard.throw_if_stopped_or_stalled();
  }
}

msghdr message_of(Batch& batch) {
  msghdr message{};
  message.msg_iov = batch.spans();
  message.msg_iovlen = batch.count();
  return message;
}

// A message of one data byte, with room to pass one file descriptor.
struct FileMessage {
  FileMessage() {
    header.msg_iov = &span;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  char byte = 0;
  iovec span{&byte, 1};
  alignas(cmsghdr) char control[CMSG_LEN(sizeof(int))] = {};
  msghdr header{};
};

// A TCP or Unix address, in the form that connect() takes.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = 0;
};

SocketAddress address_of(const std::string& host, uint16_t port) {
  SocketAddress address;
  if (port == 0) {
    sockaddr_un local{AF_UNIX, {}};
    const size_t length = host.copy(local.sun_path + 1, sizeof local.sun_path - 1);
    address.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
    std::memcpy(&address.storage, &local, address.size);
    return address;
  }
  addrinfo hints{}, *found;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw Error(Fault::Peer, "'" + host + "' is not an IP address");
  }
  address.size = found->ai_addrlen;
  std::memcpy(&address.storage, found->ai_addr, address.size);
  freeaddrinfo(found);
  return address;
}

}  // namespace

void Batch::add(const void* data, uint64_t size) {
  if (size) spans_.push_back({const_cast<void*>(data), size});
  bytes_ += size;
}

void Batch::fill(Cursor& cursor) {
  while (cursor.remaining() && count() < kBatchSpans && bytes_ < kBatchBytes) {
    const Span span = cursor.next(kBatchBytes - bytes_);
    add(span.data, span.size);
  }
}

void Batch::consume(uint64_t bytes) {
  if ((bytes_ -= bytes) == 0) {
    spans_.clear();
    first_ = 0;
    return;
  }
  while (bytes >= spans()->iov_len) bytes -= spans_[first_++].iov_len;
  *spans() = {static_cast<std::byte*>(spans()->iov_base) + bytes, spans()->iov_len - bytes};
}

Socket::Socket(Fd fd) : fd_(std::move(fd)) {
  int domain = 0;
  socklen_t size = sizeof domain;
  getsockopt(fd_.get(), SOL_SOCKET, SO_DOMAIN, &domain, &size);
  local_ = domain == AF_UNIX;
  fcntl(fd_.get(), F_SETFL, O_NONBLOCK);
  if (local_) return;
  set_option(fd_.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(fd_.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, kUnsentBytes);
  // A host that lost power sends no reset; without probes its connections would be kept for ever.
  set_option(fd_.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd_.get(), IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set_option(fd_.get(), IPPROTO_TCP, TCP_KEEPINTVL, 5);
}

Socket Socket::connect(const std::string& host, uint16_t port, StallGuard& guard) {
  const SocketAddress address = address_of(host, port);
  Fd fd(::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!fd) throw_errno(Fault::Capacity, "cannot open a socket");
  Socket socket(std::move(fd));
  // Calling connect() again reports the state of the same attempt.
  while (::connect(socket.fd(), reinterpret_cast<const sockaddr*>(&address.storage), address.size) < 0) {
    if (errno == EISCONN) break;
    if (errno != EINPROGRESS && errno != EALREADY && errno != EAGAIN && errno != EINTR) {
      throw_errno(Fault::Peer, "cannot connect to the peer");
    }
    // A Unix socket whose listener's backlog is full has nothing to poll for.
    if (errno == EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    is_ready(socket.fd(), POLLOUT, kPollIntervalMs);
    guard.throw_if_stopped_or_stalled();
  }
  return socket;
}

bool Socket::readable(int within_ms) const { return is_ready(fd(), POLLIN, within_ms); }

void Socket::await_readable(bool spins) const {
  const auto spin_until = Clock::now() + spins * kSpin;
  while (!readable(Clock::now() < spin_until ? 0 : -1)) continue;
}

void Socket::shut_down() const { shutdown(fd(), SHUT_RDWR); }

void Socket::send(Batch batch, StallGuard& guard) { send_all(batch, guard); }

void Socket::send(Batch batch, Cursor& cursor, StallGuard& guard) {
  // The head's memory does not outlive this call, so it is never spliced.
  if (cursor.remaining() >= kBatchBytes) send_all(batch, guard);
  const bool may_splice = batch.count() == 0;
  do {
    batch.fill(cursor);
    if (may_splice && batch.bytes() >= kSpliceFrom * batch.count()) splice_while_possible(batch, guard);
    send_all(batch, guard);
  } while (cursor.remaining());
}

void Socket::receive(void* data, uint64_t size, StallGuard& guard) {
  Batch batch(data, size);
  receive_all(batch, guard);
}

void Socket::receive(Cursor& cursor, StallGuard& guard) {
  if (cursor.remaining() >= kBatchBytes && Cursor(cursor).next(kBufferBelow).size < kBufferBelow) {
    std::vector<std::byte> buffer(kBufferBytes);
    while (const uint64_t size = std::min(cursor.remaining(), kBufferBytes)) {
      receive(buffer.data(), size, guard);
      scatter(buffer.data(), cursor, size, true);
    }
  }
  for (Batch batch; cursor.remaining(); receive_all(batch, guard)) batch.fill(cursor);
}

void Socket::send_file(const Fd& file, StallGuard& guard) {
  FileMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = file.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  move_some(fd(), POLLOUT, guard, [&] { return sendmsg(fd(), &message.header, MSG_NOSIGNAL); });
}

Fd Socket::receive_file(StallGuard& guard) {
  FileMessage message;
  move_some(fd(), POLLIN, guard, [&] { return recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC); });
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (!rights || rights->cmsg_type != SCM_RIGHTS || rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    throw Error(Fault::Capacity, "the peer's shared memory did not arrive; is `ulimit -n` too low?");
  }
  int number;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return Fd(number);
}

void Socket::send_all(Batch& batch, StallGuard& guard) {
  while (batch.count()) {
    const msghdr message = message_of(batch);
    batch.consume(move_some(fd(), POLLOUT, guard, [&] { return sendmsg(fd(), &message, MSG_NOSIGNAL); }));
  }
}

void Socket::receive_all(Batch& batch, StallGuard& guard) {
  while (batch.count()) {
    msghdr message = message_of(batch);
    batch.consume(move_some(fd(), POLLIN, guard, [&] { return recvmsg(fd(), &message, 0); }));
  }
}

// Sends the batch without copying it, as far as it can. The rest stays in the batch, because some sandboxes
// lack these system calls and some memory cannot be pinned.
void Socket::splice_while_possible(Batch& batch, StallGuard& guard) {
  if (!pipe_in_) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0) return;
    pipe_out_ = Fd(ends[0]);
    pipe_in_ = Fd(ends[1]);
    fcntl(pipe_in_.get(), F_SETPIPE_SZ, static_cast<int>(kBatchBytes));
  }
  while (batch.count()) {
    const ssize_t spliced = vmsplice(pipe_in_.get(), batch.spans(), batch.count(), SPLICE_F_NONBLOCK);
    if (spliced <= 0) return;
    batch.consume(static_cast<uint64_t>(spliced));
    for (auto left = static_cast<uint64_t>(spliced); left;) {
      left -= move_some(fd(), POLLOUT, guard,
                        [&] { return splice(pipe_out_.get(), nullptr, fd(), nullptr, left, 0); });
    }
  }
}

}  // namespace ascend_kv
