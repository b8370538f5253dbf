// The owner's side of the data path.
#pragma once

#include <list>
#include <thread>

#include "responder.h"

namespace ascend_kv {

// Accepts a store's data connections, and runs its Responder on a thread for each. It never takes the GIL.
class Server {
 public:
  static constexpr size_t kMaxConnections = 16384;
  // The limit on connections that have not yet presented a lease's key. It is low, so that they cannot use up
  // the process's descriptors.
  static constexpr size_t kMaxUnauthenticated = 256;

  // `listeners` are listening sockets, TCP or Unix. The regions must outlive close().
  Server(Regions regions, std::vector<uint64_t> group_of_region, std::vector<Fd> listeners, double stall_s,
         size_t max_connections = kMaxConnections);
  ~Server() { close(); }

  Responder& responder() { return responder_; }
  AccessTable& access_table() { return responder_.access_table(); }
  // Soon closes the connections that await another request. Their readers make new ones.
  void drop_idle();
  // Stops serving, and returns once no thread touches the regions.
  void close();
  // Whether this is a forked child's copy, which has none of the threads and must not be destroyed.
  bool is_inherited() const { return getpid() != owner_; }

 private:
  // An accepted connection and the thread that serves it.
  struct Connection : Session {
    using Session::Session;

    std::thread thread;
    std::atomic<bool> finished{false}, is_unauthenticated{true};
    std::atomic<Clock::time_point> idle_since{Clock::now()};  // kNotIdle while it is being served
  };

  void accept_until_closed();
  void accept_from(const Fd& listener);
  bool make_room();
  bool evict_longest_idle();
  void refuse(Socket socket, const std::string& text) const;
  void serve(Connection& connection);
  void wake();

  const size_t max_connections_;
  const pid_t owner_ = getpid();
  std::vector<Fd> listeners_;
  std::atomic<bool> closed_{false}, must_drop_idle_{false};
  Responder responder_;
  Fd wakeup_;
  std::list<Connection> connections_;  // only the acceptor thread uses it
  std::thread acceptor_;
};

}  // namespace ascend_kv
