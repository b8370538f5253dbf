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
  // `listeners` are listening sockets, TCP or Unix. The regions must outlive close().
  Server(Regions regions, std::vector<uint64_t> group_of_region, std::vector<Fd> listeners, double stall_s);
  ~Server() { close(); }

  Grants& grants() { return grants_; }
  // Returns once no thread touches the regions.
  void close();

 private:
  struct Connection {
    explicit Connection(Fd fd) : socket(std::move(fd)) {}

    Socket socket;
    std::optional<Ring> ring;
    std::thread thread;
    std::atomic<bool> finished{false};
  };

  void accept_until_closed();
  void accept_from(const Fd& listener);
  void serve(Connection& connection);
  void answer(Connection& connection);
  std::shared_ptr<const Grant> authorize(const Request& request, const Socket& socket) const;
  void send_by_ring(Connection& connection, Walk& walk, Patience& patience);
  void send_shared_memory(Socket& socket, Patience& patience);
  void wake();

  const Regions regions_;
  const std::vector<uint64_t> group_of_region_;
  const double stall_s_;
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
