// Serves one store's leased blocks, with a thread for each connection and no Python.
#pragma once

#include <list>
#include <optional>
#include <thread>

#include "grants.h"
#include "ring.h"

namespace ascend_kv {

class Server {
 public:
  static constexpr size_t kMaxConnections = 16384;
  // Connections that have not yet shown a lease. Few, so that they cannot use up the process's descriptors.
  static constexpr size_t kMaxStrangers = 256;

  // `listeners` are listening sockets, TCP or Unix. The regions must outlive close().
  Server(Regions regions, std::vector<uint64_t> group_of_region, std::vector<Fd> listeners, double stall_s,
         size_t max_connections = kMaxConnections);
  ~Server() { close(); }

  Grants& grants() { return grants_; }
  // Returns once no thread touches the regions.
  void close();
  // Whether this is a forked child's copy, which has none of the threads and must not be destroyed.
  bool is_inherited() const { return getpid() != owner_; }

 private:
  struct Connection {
    explicit Connection(Fd fd) : socket(std::move(fd)) {}

    Socket socket;
    std::optional<Ring> ring;
    std::thread thread;
    std::atomic<bool> finished{false}, is_stranger{true};
    std::atomic<Clock::time_point> idle_since{Clock::now()};  // in the far future while it is served
  };

  void accept_until_closed();
  void accept_from(const Fd& listener);
  bool make_room();
  bool evict_longest_idle();
  void refuse(Socket socket) const;
  void serve(Connection& connection);
  void answer(Connection& connection);
  void check(const Request& request, const Selection& selection, const Socket& socket) const;
  void send_by_ring(Connection& connection, Walk& walk, Patience& patience);
  void send_shared_memory(Socket& socket, Patience& patience);
  void wake();

  const Regions regions_;
  const std::vector<uint64_t> group_of_region_;
  const double stall_s_;
  const size_t max_connections_;
  const pid_t owner_ = getpid();
  std::vector<Fd> listeners_;
  std::vector<std::shared_ptr<SharedMemory>> shared_;
  std::vector<Placement> placements_;
  Grants grants_;
  std::atomic<bool> closed_{false};
  Fd wakeup_;
  std::list<Connection> connections_;  // the acceptor's alone
  std::thread acceptor_;
};

}  // namespace ascend_kv
