// The reader's side of the data path.
#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "protocol.h"
#include "ring.h"

namespace ascend_kv {

// Reads from one server. It pools connections, and maps the shared caches of a server on the same host.
class Link {
 public:
  // `host` and `port` are as for Socket::connect. `remote` gives the shapes of the server's regions.
  Link(std::string host, uint16_t port, Regions remote, unsigned threads, double stall_s,
       bool on_this_host = false);

  // Copies the plan's bytes into `into`, and returns or throws only once no more bytes can land. It is
  // thread-safe.
  void read(const Key& key, const Plan& plan, const Regions& into);
  // Drops the connections that the server has closed, and returns whether any is left or in use.
  bool alive();
  // Closes the pooled connections. Later reads make new ones.
  void drop_idle();
  // Makes current and future reads fail promptly.
  void close();

 private:
  // A pooled connection, with its ring once a large local read has needed one.
  struct Connection {
    Socket socket;
    std::unique_ptr<Ring> ring;
  };

  // The server's regions as mapped into this process. A region in its private memory has a null base.
  struct MappedRegions {
    std::list<Mapping> mappings;
    Regions regions;

    bool covers(const Selection& selection) const;
  };

  template <class Use>
  void with_connection(const Use& use);
  std::optional<Connection> take_idle();
  std::shared_ptr<const MappedRegions> view(const Key& key);
  std::shared_ptr<const MappedRegions> receive_view(Socket& socket, StallGuard& guard) const;
  void stream(const Key& key, const Plan& plan, const Regions& into, Range range);
  bool is_local() const { return port_ == 0; }

  const std::string host_;
  const uint16_t port_;
  const Regions remote_;
  const unsigned threads_;
  const double stall_s_;
  const bool on_this_host_;
  std::atomic<bool> is_short_of_cpu_{false};  // during the last large read
  std::atomic<bool> closed_{false};
  std::atomic<unsigned> reads_{0};
  std::mutex mutex_;
  std::list<Connection> idle_;
  std::shared_ptr<const MappedRegions> view_;
};

}  // namespace ascend_kv
