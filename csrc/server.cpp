#include "server.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>

namespace ascend_kv {
namespace {

constexpr size_t kMaxConnections = 8192;

// splice() cannot be told not to raise SIGPIPE, and other signals are for Python's main thread.
void block_signals() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

}  // namespace

Server::Server(Regions regions, std::vector<uint64_t> group_of_region, std::vector<Fd> listeners,
               double stall_s)
    : regions_(std::move(regions)),
      group_of_region_(std::move(group_of_region)),
      stall_s_(stall_s),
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
  // Out of descriptors, the listener stays readable; do not spin on it.
  if (!fd && errno != EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(kNapMs));
  if (!fd || connections_.size() >= kMaxConnections) return;
  Connection& connection = connections_.emplace_back(std::move(fd));
  try {
    connection.thread = std::thread([this, &connection] { serve(connection); });
  } catch (const std::system_error&) {
    connections_.pop_back();
  }
}

void Server::serve(Connection& connection) {
  try {
    // Only a connection that has shown a lease may sit idle.
    answer(connection);
    while (!closed_) {
      if (connection.socket.readable(-1)) answer(connection);
    }
  } catch (const std::exception&) {
    // The reader learns of it from the closed connection, and asks the book for the cause.
  }
  connection.finished = true;
  wake();
}

void Server::answer(Connection& connection) {
  Socket& socket = connection.socket;
  Patience for_request(stall_s_, closed_, Fault::Closed);
  Request request;
  std::shared_ptr<const Grant> grant;
  try {
    request = receive_request(socket, for_request);
    grant = authorize(request, socket);
  } catch (const Error& error) {
    send_refusal(socket, error, for_request);
    throw;
  }
  Patience patience(stall_s_, grant->ended, Fault::Lease);
  Walk walk(request.selection, regions_, request.range);
  switch (request.verb) {
    case Verb::ReadBySocket:
      return socket.send(consent(), walk, patience);
    case Verb::ReadByRing:
      return send_by_ring(connection, walk, patience);
    case Verb::Map:
      return send_shared_memory(socket, patience);
  }
}

std::shared_ptr<const Grant> Server::authorize(const Request& request, const Socket& socket) const {
  const bool needs_local = request.verb == Verb::ReadByRing || request.verb == Verb::Map;
  if (request.verb != Verb::ReadBySocket && !(needs_local && socket.is_local())) {
    throw Error(Fault::Protocol, "this connection does not take that request");
  }
  auto grant = grants_.find(request.key);
  const uint64_t size = measure(request.selection, regions_);
  if (request.range.begin > request.range.end || request.range.end > size) {
    throw Error(Fault::Protocol, "the requested range lies outside the plan");
  }
  grant->check(request.selection, group_of_region_);
  return grant;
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
