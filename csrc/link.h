// The reader's side of the data path.
#pragma once

#include <deque>
#include <list>
#include <mutex>
#include <optional>

#include "protocol.h"
#include "ring.h"

namespace ascend_kv {

// A read together with its check, and perhaps its claim.
struct Transfer {
  Key key, receipt;
  std::vector<Plan> parts;  // the chunks of a packed read, or else one plan
  bool is_packed = false;
  // With a claimant, the source's block ids are positions in the lease, and the check is a release.
  std::optional<Claimant> claimant;
  std::atomic<bool> has_read{false};  // once all bytes have landed, whatever the check then says
};

// Reads from one server. It pools connections, and maps the shared caches of a server on the same host.
class Link {
 public:
  class PackedRead;

  // `host` and `port` are as for Socket::connect. `remote` gives the shapes of the server's regions.
  Link(std::string host, uint16_t port, Regions remote, unsigned threads, double stall_s,
       bool on_this_host = false);

  // Copies the plan's bytes into `into`, and returns or throws only once no more bytes can land. It is
  // thread-safe.
  void read(const Key& key, const Plan& plan, const Regions& into);
  // Carries out a transfer as read() does. It returns only if the server then confirms the lease.
  void pull(Transfer& transfer, const Regions& into);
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
  Connection take_connection(const Use& first_use);
  template <class Use>
  void with_connection(Connection* given, const Use& use);
  void put_back(Connection connection);
  std::optional<Connection> take_idle();
  std::shared_ptr<const MappedRegions> view(const Key& key, Connection* given);
  std::shared_ptr<const MappedRegions> receive_view(Socket& socket, StallGuard& guard) const;
  Connection claim(Transfer& transfer, const Regions& into);
  void read(const Key& key, const Plan& plan, const Regions& into, Connection* given);
  void stream(const Key& key, const Plan& plan, const Regions& into, Range range, Connection* given);
  void order(Connection& connection, const Key& key, const std::vector<Plan>& chunks, StallGuard& guard);
  void receive_chunk(Connection& connection, const Selection& destination, const Regions& into, bool is_last,
                     StallGuard& guard);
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

// A packed read whose caller takes the chunks one at a time. Its bytes count only once the last has come.
class Link::PackedRead {
 public:
  // Orders the chunks' sources. The link must outlive this.
  PackedRead(Link& link, const Key& key, const std::vector<Plan>& chunks);
  ~PackedRead() { --link_.reads_; }

  void receive(const Selection& destination, const Regions& into);
  // Gives up the chunks that are left.
  void close() { connection_.reset(); }

 private:
  Link& link_;
  std::deque<uint64_t> sizes_;  // of the chunks that are left
  std::optional<Connection> connection_;
};

}  // namespace ascend_kv
