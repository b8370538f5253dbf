#include "link.h"

#include "copy.h"
#include "parallel.h"

namespace ascend_kv {
namespace {

// Up to this size, one trip through the socket is faster than waking both ends of a ring.
constexpr uint64_t kRingFrom = 32 << 10;

// Up to this size, a read over TCP gains nothing from a second stream.
constexpr uint64_t kSplitFrom = 2 << 20;

// A stream that runs on a core for less than this share of its time is short of CPU.
constexpr double kShortOfCpuBelow = 0.65;

// The share of the timeout that a pooled connection may stall for. The rest is for a new one.
constexpr double kPooledShareOfStall = 0.25;

int64_t thread_cpu_ns() {
  timespec used;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return int64_t{used.tv_sec} * 1'000'000'000 + used.tv_nsec;
}

// Increments a counter for as long as it lives.
struct ScopedCount {
  explicit ScopedCount(std::atomic<unsigned>& counter) : count(counter) { ++count; }
  ~ScopedCount() { --count; }

  std::atomic<unsigned>& count;
};

}  // namespace

bool Link::MappedRegions::covers(const Selection& selection) const {
  return std::all_of(selection.slices.begin(), selection.slices.end(),
                     [this](const Slice& slice) { return regions[slice.region].base != nullptr; });
}

Link::Link(std::string host, uint16_t port, Regions remote, unsigned threads, double stall_s,
           bool on_this_host)
    : host_(std::move(host)),
      port_(port),
      remote_(std::move(remote)),
      threads_(threads),
      stall_s_(stall_s),
      on_this_host_(on_this_host || is_local()) {}

// Returns a connection on which `first_use` has succeeded. It must be safe to repeat.
template <class Use>
Link::Connection Link::take_connection(const Use& first_use) {
  const auto attempt = [&](std::optional<Connection> connection, double stall_s) {
    StallGuard guard(stall_s, closed_, Fault::Closed);
    guard.throw_if_stopped();
    if (!connection) connection = Connection{Socket::connect(host_, port_, guard), nullptr};
    first_use(*connection, guard);
    return std::move(*connection);
  };
  double stall_s = stall_s_;
  if (std::optional<Connection> pooled = take_idle()) {
    const double pooled_s = stall_s_ * kPooledShareOfStall;
    try {
      return attempt(std::move(pooled), pooled_s);
    } catch (const Error& error) {
      // The server may have closed it, or a firewall may be dropping its packets, and those of the other
      // pooled connections.
      if (error.fault != Fault::Peer && error.fault != Fault::Deadline) throw;
      if (error.fault == Fault::Deadline) stall_s -= pooled_s;
      drop_idle();
    }
  }
  return attempt(std::nullopt, stall_s);
}

// Uses the given connection, or else borrows one.
template <class Use>
void Link::with_connection(Connection* given, const Use& use) {
  if (!given) return put_back(take_connection(use));
  StallGuard guard(stall_s_, closed_, Fault::Closed);
  use(*given, guard);
}

// A connection that failed is in an unknown state, so only success returns it to the pool.
void Link::put_back(Connection connection) {
  const std::lock_guard lock(mutex_);
  if (!closed_) idle_.push_back(std::move(connection));
}

void Link::read(const Key& key, const Plan& plan, const Regions& into) {
  const ScopedCount in_use(reads_);
  read(key, plan, into, nullptr);
}

void Link::pull(Transfer& transfer, const Regions& into) {
  const ScopedCount in_use(reads_);
  std::optional<Connection> claiming;
  if (transfer.claimant) claiming = claim(transfer, into);
  Connection* const given = claiming ? &*claiming : nullptr;
  if (transfer.is_packed) {
    for (const Plan& chunk : transfer.parts) measure(chunk, remote_, into);
    with_connection(given, [&](Connection& connection, StallGuard& guard) {
      order(connection, transfer.key, transfer.parts, guard);
      for (const Plan& chunk : transfer.parts) {
        receive_chunk(connection, chunk.destination, into, &chunk == &transfer.parts.back(), guard);
      }
    });
  } else if (!transfer.has_read) {
    read(transfer.key, transfer.parts.at(0), into, given);
  }
  transfer.has_read = true;
  with_connection(given, [&](Connection& connection, StallGuard& guard) {
    const RequestKind kind = given ? RequestKind::Release : RequestKind::Confirm;
    send_request(connection.socket, kind, transfer.key, {0, 0}, {}, guard);
    Key receipt;
    connection.socket.receive(receipt.data(), receipt.size(), guard);
    if (receipt != transfer.receipt) throw Error(Fault::Protocol, "the peer is not the lease's owner");
  });
  if (claiming) put_back(std::move(*claiming));
}

// Claims the lease. A small read's bytes come in the reply. Otherwise its block ids do, and go into the
// plans.
Link::Connection Link::claim(Transfer& transfer, const Regions& into) {
  const Plan& plan = transfer.parts.at(0);
  const uint64_t size = measure(plan, remote_, into);
  const bool is_small = size && !transfer.is_packed && size <= (is_local() ? kRingFrom : kSplitFrom);
  return take_connection([&](Connection& connection, StallGuard& guard) {
    Socket& socket = connection.socket;
    if (is_small) {
      send_claim(socket, transfer.key, *transfer.claimant, size, plan.source, guard);
      Cursor cursor(plan.destination, into, {0, size});
      socket.receive(cursor, guard);
      transfer.has_read = true;
      return;
    }
    send_claim(socket, transfer.key, *transfer.claimant, 0, {}, guard);
    BlockList blocks(transfer.claimant->blocks);
    socket.receive(blocks.data(), blocks.size() * sizeof(uint64_t), guard);
    for (Plan& part : transfer.parts) resolve(part.source, blocks);
  });
}

void Link::read(const Key& key, const Plan& plan, const Regions& into, Connection* given) {
  const uint64_t size = measure(plan, remote_, into);
  if (is_local()) {
    const auto shared = view(key, given);
    if (shared->covers(plan.source)) return copy(plan, shared->regions, into, threads_, closed_);
  }
  // On one host each stream keeps a core busy at both ends, and stalls whenever either end is descheduled.
  // When CPU is short, more streams fill those gaps. Otherwise they only add contention.
  const unsigned usual = threads_for(size, on_this_host_ ? threads_ / 2 : threads_);
  const unsigned streams = is_short_of_cpu_ ? threads_for(size, threads_) : usual;
  const uint64_t share = (size / streams + 4095) / 4096 * 4096;
  const auto began = Clock::now();
  std::atomic<int64_t> busy_ns{0};
  in_parallel(streams, [&](unsigned index) {
    const Range range{index * share, index + 1 == streams ? size : (index + 1) * share};
    busy_ns -= thread_cpu_ns();
    stream(key, plan, into, range, index ? nullptr : given);
    busy_ns += thread_cpu_ns();
  });
  if (threads_for(size, threads_) > usual) {
    is_short_of_cpu_ = std::chrono::nanoseconds(busy_ns) < kShortOfCpuBelow * usual * (Clock::now() - began);
  }
}

bool Link::alive() {
  const std::lock_guard lock(mutex_);
  idle_.remove_if([](const Connection& connection) { return connection.socket.readable(0); });
  return !idle_.empty() || reads_ > 0;
}

void Link::drop_idle() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

void Link::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  idle_.clear();
  view_.reset();
}

std::optional<Link::Connection> Link::take_idle() {
  const std::lock_guard lock(mutex_);
  while (!idle_.empty()) {
    Connection connection = std::move(idle_.back());
    idle_.pop_back();
    if (!connection.socket.readable(0)) return connection;
  }
  return std::nullopt;
}

std::shared_ptr<const Link::MappedRegions> Link::view(const Key& key, Connection* given) {
  if (const std::lock_guard lock(mutex_); view_) return view_;
  std::shared_ptr<const MappedRegions> fresh;
  with_connection(given, [&](Connection& connection, StallGuard& guard) {
    send_request(connection.socket, RequestKind::Map, key, {0, 0}, {}, guard);
    fresh = receive_view(connection.socket, guard);
  });
  const std::lock_guard lock(mutex_);
  if (!closed_) view_ = fresh;
  return fresh;
}

std::shared_ptr<const Link::MappedRegions> Link::receive_view(Socket& socket, StallGuard& guard) const {
  uint64_t count;
  std::vector<Placement> placements(remote_.size());
  socket.receive(&count, sizeof count, guard);
  socket.receive(placements.data(), placements.size() * sizeof(Placement), guard);
  if (count > remote_.size()) throw Error(Fault::Protocol, "the peer has more shared files than caches");

  auto view = std::make_shared<MappedRegions>();
  std::vector<const Mapping*> files;
  while (files.size() < count) {
    files.push_back(&view->mappings.emplace_back(socket.receive_file(guard), Access::ReadOnly));
  }
  for (size_t index = 0; index < remote_.size(); ++index) {
    Region& region = view->regions.emplace_back(remote_[index]);
    const auto [file, offset] = placements[index];
    if (file == Placement::kPrivate) continue;
    if (file >= count || offset > files[file]->size() || region.extent() > files[file]->size() - offset) {
      throw Error(Fault::Protocol, "a cache of the peer lies outside its shared memory");
    }
    region.base = files[file]->data() + offset;
  }
  return view;
}

void Link::stream(const Key& key, const Plan& plan, const Regions& into, Range range, Connection* given) {
  with_connection(given, [&](Connection& connection, StallGuard& guard) {
    Socket& socket = connection.socket;
    const RequestKind kind =
        is_local() && range.size() > kRingFrom ? RequestKind::ReadByRing : RequestKind::ReadBySocket;
    send_request(socket, kind, key, range, plan.source, guard);
    Cursor cursor(plan.destination, into, range);
    if (kind == RequestKind::ReadBySocket) return socket.receive(cursor, guard);
    if (!connection.ring) connection.ring = std::make_unique<Ring>(socket.receive_file(guard));
    connection.ring->receive(cursor, socket, guard);
  });
}

void Link::order(Connection& connection, const Key& key, const std::vector<Plan>& chunks, StallGuard& guard) {
  Socket& socket = connection.socket;
  if (chunks.empty()) throw Error(Fault::Block, "a packed read has no chunk");
  send_order(socket, key, chunks, guard);
  if (is_local() && !connection.ring) connection.ring = std::make_unique<Ring>(socket.receive_file(guard));
}

void Link::receive_chunk(Connection& connection, const Selection& destination, const Regions& into,
                         bool is_last, StallGuard& guard) {
  Socket& socket = connection.socket;
  Cursor cursor(destination, into, {0, measure(destination, into)});
  receive_reply(socket, guard);
  if (is_local()) {
    connection.ring->receive(cursor, socket, guard);
  } else {
    socket.receive(cursor, guard);
  }
  socket.send(Batch("", 1), guard);
  if (is_last) receive_reply(socket, guard);
}

Link::PackedRead::PackedRead(Link& link, const Key& key, const std::vector<Plan>& chunks) : link_(link) {
  const ScopedCount in_use(link.reads_);
  for (const Plan& chunk : chunks) sizes_.push_back(measure(chunk.source, link.remote_));
  connection_ = link.take_connection(
      [&](Connection& connection, StallGuard& guard) { link.order(connection, key, chunks, guard); });
  ++link.reads_;
}

void Link::PackedRead::receive(const Selection& destination, const Regions& into) {
  std::optional<Connection> connection = std::exchange(connection_, std::nullopt);
  if (!connection) throw Error(Fault::Closed, "the packed read has ended");
  if (measure(destination, into) != sizes_.front()) throw Error(Fault::Block, "the chunk has another size");
  sizes_.pop_front();
  StallGuard guard(link_.stall_s_, link_.closed_, Fault::Closed);
  link_.receive_chunk(*connection, destination, into, sizes_.empty(), guard);
  if (sizes_.empty()) return link_.put_back(std::move(*connection));
  connection_ = std::move(connection);
}

}  // namespace ascend_kv
