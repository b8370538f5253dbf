// What a store does with each request on a data connection.
#pragma once

#include <functional>
#include <optional>

#include "access_table.h"
#include "order.h"
#include "ring.h"

namespace ascend_kv {

// The owner's end of one data connection.
struct Session {
  explicit Session(Fd fd) : socket(std::move(fd)) {}

  Socket socket;
  std::optional<Ring> ring;
  // The last claim that it made, which only it can release. So a request that was overheard is of no use.
  std::shared_ptr<const AccessGrant> claimed;
  LeaseTable::Id holder;
};

// Answers the requests for one store's blocks. It is thread-safe, and never takes the GIL.
class Responder {
 public:
  Responder(Regions regions, std::vector<uint64_t> group_of_region, double stall_s,
            const std::atomic<bool>& closed);

  AccessTable& access_table() { return access_table_; }
  // An eventfd, which is written when a release has ended a watched lease, or an order has come.
  const Fd& events() const { return events_; }
  // Returns the new orders, and resets events().
  std::vector<std::shared_ptr<Order>> take_orders();

  // Answers the next request, and calls `on_known_key` once it has shown a live lease's key. If it throws,
  // the connection is in an unknown state.
  void answer(Session& session, const std::function<void()>& on_known_key);
  // Lets go of its files. Call it once no thread is in answer().
  void close();

 private:
  // A request that is being answered.
  struct Exchange {
    Session& session;
    const Request request;
    const std::shared_ptr<const AccessGrant> grant;
    StallGuard& guard;
    bool is_replying = false;  // after which an error would be taken for data
  };

  void read(Exchange& exchange);
  void map(Exchange& exchange);
  void claim(Exchange& exchange);
  void confirm(Exchange& exchange);
  void pack(Exchange& exchange);
  void deliver(Exchange& exchange, Order& order) const;
  Cursor check(const Exchange& exchange, const Selection& selection) const;
  void accept_for_ring(Exchange& exchange) const;

  const Regions regions_;
  const std::vector<uint64_t> group_of_region_;
  const double stall_s_;
  const std::atomic<bool>& closed_;
  Fd events_;
  std::vector<std::shared_ptr<SharedMemory>> shared_;
  std::vector<Placement> placements_;
  AccessTable access_table_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Order>> orders_;
};

}  // namespace ascend_kv
