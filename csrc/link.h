// A reader's way to one server: pooled connections, and on one host a mapping of its shared caches.
#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "protocol.h"
#include "ring.h"

namespace ascend_kv {

class Link {
 public:
  // Takes an address as Socket::connect does, and the shapes of the server's regions.
  Link(std::string host, uint16_t port, Regions remote, unsigned threads, double stall_s,
       bool on_this_host = false);

  // Returns or throws only once no more bytes can land. Many threads may call it at once.
  void read(const Key& key, const Plan& plan, const Regions& into);
  // Drops the connections that the server has closed, and says whether any is left or in use.
  bool alive();
  // Makes every read, present or future, fail soon.
  void close();

 private:
  struct Connection {
    Socket socket;
    std::unique_ptr<Ring> ring;
  };

  // The server's regions as we see them; those in its private memory have no base.
  struct View {
    std::list<Mapping> mappings;
    Regions regions;

    bool covers(const Selection& selection) const;
  };

  template <class Use>
  void with_connection(const Use& use);
  std::optional<Connection> take_idle();
  std::shared_ptr<const View> view(const Key& key);
  std::shared_ptr<const View> receive_view(Socket& socket, Patience& patience) const;
  void stream(const Key& key, const Plan& plan, const Regions& into, Range range);
  bool is_local() const { return port_ == 0; }

  const std::string host_;
  const uint16_t port_;
  const Regions remote_;
  const unsigned threads_;
  const double stall_s_;
  const bool on_this_host_;
  std::atomic<bool> is_crowded_{false};  // during the last large read
  std::atomic<bool> closed_{false};
  std::atomic<unsigned> reads_{0};
  std::mutex mutex_;
  std::list<Connection> idle_;
  std::shared_ptr<const View> view_;
};

}  // namespace ascend_kv
