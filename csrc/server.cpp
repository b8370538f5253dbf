#include "server.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>

namespace ascend_kv {
namespace {

// Time for a new reader's first request to arrive, however many others are connecting.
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
  // A forked child may hold them open.
  for (const Fd& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);
  listeners_.clear();
  shared_.clear();
  wakeup_ = Fd();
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
    connections_.remove_if([](Connection& connection) {
      if (connection.finished) connection.thread.join();
      return !connection.thread.joinable();
    });
    for (size_t index = 0; index < listeners_.size(); ++index) {
      if (watched[index].revents) accept_from(listeners_[index]);
    }
  }
  for (Connection& connection : connections_) connection.socket.shut_down();
  for (Connection& connection : connections_) connection.thread.join();
  connections_.clear();
}

void Server::accept_from(const Fd& listener) {
  Fd fd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!fd) {
    // Out of descriptors, the listener stays readable; do not spin on it.
    const bool is_starved = errno != EAGAIN && errno != ECONNABORTED;
    if (is_starved && !evict_longest_idle()) std::this_thread::sleep_for(std::chrono::milliseconds(kNapMs));
    return;
  }
  if (!make_room()) return refuse(Socket(std::move(fd)));
  Connection& connection = connections_.emplace_back(std::move(fd));
  try {
    connection.thread = std::thread([this, &connection] { serve(connection); });
  } catch (const std::system_error&) {
    connections_.pop_back();
  }
}

bool Server::make_room() {
  const auto strangers = [this] {
    return static_cast<size_t>(std::count_if(connections_.begin(), connections_.end(),
                                             [](const Connection& c) { return c.is_stranger.load(); }));
  };
  while (!closed_ && (connections_.size() >= max_connections_ || strangers() >= kMaxStrangers)) {
    if (!evict_longest_idle()) return false;
  }
  return true;
}

// Strangers go first. One that is still new is only waited for. Returns false if all are being served.
bool Server::evict_longest_idle() {
  const auto claim = [](const Connection& c) { return std::pair(!c.is_stranger, c.idle_since.load()); };
  const auto weakest = std::min_element(connections_.begin(), connections_.end(),
                                        [&](const auto& a, const auto& b) { return claim(a) < claim(b); });
  if (weakest == connections_.end()) return false;
  const auto [has_shown_lease, idle_since] = claim(*weakest);
  if (idle_since == kNotIdle) return !has_shown_lease;  // then it is just showing one
  if (!has_shown_lease && Clock::now() < idle_since + kGrace) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return true;
  }
  weakest->socket.shut_down();
  weakest->thread.join();
  connections_.erase(weakest);
  return true;
}

void Server::refuse(Socket socket) const {
  const std::string text =
      "the store is serving " + std::to_string(max_connections_) + " connections, which is the limit";
  Patience none(0, closed_, Fault::Closed);
  try {
    send_refusal(socket, Error(Fault::Capacity, text), none);
  } catch (const Error&) {
    // The reader has left already.
  }
}

void Server::serve(Connection& connection) {
  try {
    // Only a connection that has shown a lease may sit idle.
    do {
      answer(connection);
      connection.idle_since = Clock::now();
      while (!connection.socket.readable(-1)) continue;
    } while (!closed_);
  } catch (const std::exception&) {
    // The reader learns of it from the closed connection, and asks the book for the cause.
  }
  connection.socket.shut_down();
  connection.finished = true;
  wake();
}

void Server::answer(Connection& connection) {
  Socket& socket = connection.socket;
  Patience for_request(stall_s_, closed_, Fault::Closed);
  Request request;
  Selection selection;
  std::shared_ptr<const Grant> grant;
  try {
    request = receive_request(socket, for_request);
    grant = grants_.find(request.key);
    connection.idle_since = kNotIdle;
    connection.is_stranger = false;
    selection = receive_selection(socket, request, for_request);
    check(request, selection, socket);
    grant->check(selection, group_of_region_);
  } catch (const Error& error) {
    send_refusal(socket, error, for_request);
    throw;
  }
  Patience patience(stall_s_, grant->ended, Fault::Lease);
  Walk walk(selection, regions_, request.range);
  switch (request.verb) {
    case Verb::ReadBySocket:
      return socket.send(consent(), walk, patience);
    case Verb::ReadByRing:
      return send_by_ring(connection, walk, patience);
    case Verb::Map:
      return send_shared_memory(socket, patience);
  }
}

void Server::check(const Request& request, const Selection& selection, const Socket& socket) const {
  const bool needs_local = request.verb == Verb::ReadByRing || request.verb == Verb::Map;
  if (request.verb != Verb::ReadBySocket && !(needs_local && socket.is_local())) {
    throw Error(Fault::Protocol, "this connection does not take that request");
  }
  const uint64_t size = measure(selection, regions_);
  if (request.range.begin > request.range.end || request.range.end > size) {
    throw Error(Fault::Protocol, "the requested range lies outside the plan");
  }
}

void Server::send_by_ring(Connection& connection, Walk& walk, Patience& patience) {
  connection.socket.send(consent(), patience);
  if (!connection.ring) {
    const auto memory = SharedMemory::create(Ring::kBytes, Access::ReadWrite);
    connection.ring.emplace(memory->file());
    connection.socket.send_file(memory->file(), patience);
  }
  connection.ring->send(walk, connection.socket, patience);
}

void Server::send_shared_memory(Socket& socket, Patience& patience) {
  const uint64_t files = shared_.size();
  Batch reply = consent();
  reply.add(&files, sizeof files);
  reply.add(placements_.data(), placements_.size() * sizeof(Placement));
  socket.send(std::move(reply), patience);
  for (const auto& memory : shared_) socket.send_file(memory->file(), patience);
}

}  // namespace ascend_kv
