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
    : max_connections_(max_connections),
      listeners_(std::move(listeners)),
      responder_(std::move(regions), std::move(group_of_region), stall_s, closed_),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wakeup_) throw_errno(Fault::Capacity, "cannot create an eventfd");
  acceptor_ = std::thread([this] { accept_until_closed(); });
}

void Server::close() {
  if (closed_.exchange(true)) return;
  wake();
  acceptor_.join();
  // Closing is not enough, because a forked child may hold the listeners open.
  for (const Fd& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);
  listeners_.clear();
  responder_.close();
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
      responder_.answer(connection, [&] {
        connection.idle_since = kNotIdle;
        connection.is_unauthenticated = false;
      });
      connection.idle_since = Clock::now();
      connection.socket.await_readable(/*spins=*/connection.claimed != nullptr);
    } while (!closed_);
  } catch (const std::exception&) {
    // The reader sees the connection close, and asks the lease server for the cause.
  }
  connection.socket.shut_down();
  connection.finished = true;
  wake();
}

}  // namespace ascend_kv
