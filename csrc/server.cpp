#include "server.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>

namespace ascend_kv {
namespace {

// A new connection is not evicted for this long, so that its first request has time to arrive.
constexpr std::chrono::milliseconds kGrace{100};
constexpr Clock::time_point kNotIdle = Clock::time_point::max();

// splice() cannot be told not to raise SIGPIPE, and other signals are for Python's main thread.
void block_signals() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

}  // namespace

Server::Server(Regions regions, std::vector<uint64_t> group_of_region, std::vector<Fd> listeners,
               double stall_s, size_t max_connections)
    : regions_(std::move(regions)),
      group_of_region_(std::move(group_of_region)),
      stall_s_(stall_s),
      max_connections_(max_connections),
      listeners_(std::move(listeners)),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wakeup_) throw_errno(Fault::Capacity, "cannot create an eventfd");
  if (group_of_region_.size() != regions_.size()) throw Error(Fault::Block, "each region needs one group");
  for (const Region& region : regions_) {
    const auto memory = SharedMemory::containing(region.base, region.extent());
    if (!memory) {
      placements_.push_back({Placement::kPrivate, 0});
      continue;
    }
    const auto file =
        static_cast<uint64_t>(std::find(shared_.begin(), shared_.end(), memory) - shared_.begin());
    if (file == shared_.size()) shared_.push_back(memory);
    placements_.push_back({file, static_cast<uint64_t>(region.base - memory->data())});
  }
  acceptor_ = std::thread([this] { accept_until_closed(); });
}

void Server::close() {
  if (closed_.exchange(true)) return;
  wake();
  acceptor_.join();
  // Closing is not enough, because a forked child may hold the listeners open.
  for (const Fd& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);
  listeners_.clear();
  shared_.clear();
  wakeup_ = Fd();
}

void Server::drop_idle() {
  must_drop_idle_ = true;
  wake();
}

void Server::wake() { eventfd_write(wakeup_.get(), 1); }

void Server::accept_until_closed() {
  block_signals();
  std::vector<pollfd> watched;
  for (const Fd& listener : listeners_) watched.push_back({listener.get(), POLLIN, 0});
  watched.push_back({wakeup_.get(), POLLIN, 0});
  while (!closed_) {
    if (poll(watched.data(), watched.size(), -1) <= 0) continue;
    eventfd_t ignored;
    eventfd_read(wakeup_.get(), &ignored);
    if (must_drop_idle_.exchange(false)) {
      for (const Connection& c : connections_) {
        if (!c.is_unauthenticated && c.idle_since.load() != kNotIdle) c.socket.shut_down();
      }
    }
    connections_.remove_if([](Connection& connection) {
      if (connection.finished) connection.thread.join();
      return !connection.thread.joinable();
    });
    for (size_t index = 0; index < listeners_.size(); ++index) {
      try {
        if (watched[index].revents) accept_from(listeners_[index]);
      } catch (const std::bad_alloc&) {
        // That reader's connection is lost. An exception that left this thread would end the process.
      }
    }
  }
  for (Connection& connection : connections_) connection.socket.shut_down();
  for (Connection& connection : connections_) connection.thread.join();
  connections_.clear();
}

void Server::accept_from(const Fd& listener) {
  Fd fd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!fd) {
    // When descriptors run out, the listener stays readable. Free one or sleep, so as not to spin.
    const bool is_starved = errno != EAGAIN && errno != ECONNABORTED;
    if (is_starved && !evict_longest_idle())
      std::this_thread::sleep_for(std::chrono::milliseconds(kPollIntervalMs));
    return;
  }
  if (!make_room()) {
    return refuse(Socket(std::move(fd)), "the store is serving " + std::to_string(max_connections_) +
                                             " connections, which is the limit");
  }
  Connection& connection = connections_.emplace_back(std::move(fd));
  try {
    connection.thread = std::thread([this, &connection] { serve(connection); });
  } catch (const std::exception&) {
    Socket unserved = std::move(connection.socket);
    connections_.pop_back();
    refuse(std::move(unserved), "the store's process is out of threads");
  }
}

bool Server::make_room() {
  const auto unauthenticated = [this] {
    return static_cast<size_t>(
        std::count_if(connections_.begin(), connections_.end(),
                      [](const Connection& c) { return c.is_unauthenticated.load(); }));
  };
  while (!closed_ && (connections_.size() >= max_connections_ || unauthenticated() >= kMaxUnauthenticated)) {
    if (!evict_longest_idle()) return false;
  }
  return true;
}

// Evicts one connection: the oldest unauthenticated one, or else the longest idle. It only waits if that
// connection is still within kGrace. Returns false if every connection is being served.
bool Server::evict_longest_idle() {
  const auto priority = [](const Connection& c) {
    return std::pair(!c.is_unauthenticated, c.idle_since.load());
  };
  const auto victim =
      std::min_element(connections_.begin(), connections_.end(),
                       [&](const auto& a, const auto& b) { return priority(a) < priority(b); });
  if (victim == connections_.end()) return false;
  const auto [is_authenticated, idle_since] = priority(*victim);
  if (idle_since == kNotIdle) return !is_authenticated;  // it is being authenticated, so try again
  if (!is_authenticated && Clock::now() < idle_since + kGrace) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return true;
  }
  victim->socket.shut_down();
  victim->thread.join();
  connections_.erase(victim);
  return true;
}

void Server::refuse(Socket socket, const std::string& text) const {
  StallGuard no_wait(0, closed_, Fault::Closed);
  try {
    send_error_reply(socket, Error(Fault::Capacity, text), no_wait);
  } catch (const Error&) {
    // The reader has left already.
  }
}

void Server::serve(Connection& connection) {
  try {
    // The first request has a deadline, so only an authenticated connection can stay idle.
    do {
      answer(connection);
      connection.idle_since = Clock::now();
      while (!connection.socket.readable(-1)) continue;
    } while (!closed_);
  } catch (const std::exception&) {
    // The reader sees the connection close, and asks the lease server for the cause.
  }
  connection.socket.shut_down();
  connection.finished = true;
  wake();
}

void Server::answer(Connection& connection) {
  Socket& socket = connection.socket;
  StallGuard request_guard(stall_s_, closed_, Fault::Closed);
  Request request;
  Selection selection;
  std::shared_ptr<const AccessGrant> grant;
  std::shared_ptr<SharedMemory> new_ring;
  try {
    request = receive_request(socket, request_guard);
    grant = access_table_.find(request.key);
    connection.idle_since = kNotIdle;
    connection.is_unauthenticated = false;
    selection = receive_selection(socket, request, request_guard);
    check(request, selection, socket);
    grant->check(selection, group_of_region_);
    // Before the reply, which can then say that descriptors or memory ran out.
    if (request.kind == RequestKind::ReadByRing && !connection.ring) {
      new_ring = SharedMemory::create(Ring::kBytes, Access::ReadWrite);
      connection.ring.emplace(new_ring->file());
    }
  } catch (const Error& error) {
    send_error_reply(socket, error, request_guard);
    throw;
  }
  StallGuard guard(stall_s_, grant->ended, Fault::Lease);
  Cursor cursor(selection, regions_, request.range);
  switch (request.kind) {
    case RequestKind::ReadBySocket:
      return socket.send(ok_reply(), cursor, guard);
    case RequestKind::ReadByRing:
      socket.send(ok_reply(), guard);
      if (new_ring) socket.send_file(std::exchange(new_ring, nullptr)->file(), guard);
      return connection.ring->send(cursor, socket, guard);
    case RequestKind::Map:
      return send_shared_memory(socket, guard);
  }
}

void Server::check(const Request& request, const Selection& selection, const Socket& socket) const {
  const bool needs_local = request.kind == RequestKind::ReadByRing || request.kind == RequestKind::Map;
  if (request.kind != RequestKind::ReadBySocket && !(needs_local && socket.is_local())) {
    throw Error(Fault::Protocol, "this connection does not take that request");
  }
  const uint64_t size = measure(selection, regions_);
  if (request.range.begin > request.range.end || request.range.end > size) {
    throw Error(Fault::Protocol, "the requested range lies outside the plan");
  }
}

void Server::send_shared_memory(Socket& socket, StallGuard& guard) {
  const uint64_t files = shared_.size();
  Batch reply = ok_reply();
  reply.add(&files, sizeof files);
  reply.add(placements_.data(), placements_.size() * sizeof(Placement));
  socket.send(std::move(reply), guard);
  for (const auto& memory : shared_) socket.send_file(memory->file(), guard);
}

}  // namespace ascend_kv
