#include "link.h"

#include "copy.h"
#include "parallel.h"

namespace ascend_kv {
namespace {

// Up to this size, one trip through the socket is faster than waking both ends of a ring.
constexpr uint64_t kRingFrom = 32 << 10;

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

// A connection that failed is in an unknown state, so only success returns it to the pool.
template <class Use>
void Link::with_connection(const Use& use) {
  const auto attempt = [&](std::optional<Connection> connection, double stall_s) {
    StallGuard guard(stall_s, closed_, Fault::Closed);
    guard.throw_if_stopped();
    if (!connection) connection = Connection{Socket::connect(host_, port_, guard), nullptr};
    use(*connection, guard);
    const std::lock_guard lock(mutex_);
    if (!closed_) idle_.push_back(std::move(*connection));
  };
  double stall_s = stall_s_;
  if (std::optional<Connection> pooled = take_idle()) {
    const double pooled_s = stall_s_ * kPooledShareOfStall;
    try {
      return attempt(std::move(pooled), pooled_s);
    } catch (const Error& error) {
      // The server may have closed it, or a firewall may be dropping its packets, and those of the other
      // pooled connections. A read is safe to repeat on a new one.
      if (error.fault != Fault::Peer && error.fault != Fault::Deadline) throw;
      if (error.fault == Fault::Deadline) stall_s -= pooled_s;
      drop_idle();
    }
  }
  attempt(std::nullopt, stall_s);
}

void Link::read(const Key& key, const Plan& plan, const Regions& into) {
  const ScopedCount in_use(reads_);
  const uint64_t size = measure(plan, remote_, into);
  if (is_local()) {
    const auto shared = view(key);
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
    busy_ns -= thread_cpu_ns();
    stream(key, plan, into, {index * share, index + 1 == streams ? size : (index + 1) * share});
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

std::shared_ptr<const Link::MappedRegions> Link::view(const Key& key) {
  if (const std::lock_guard lock(mutex_); view_) return view_;
  std::shared_ptr<const MappedRegions> fresh;
  with_connection([&](Connection& connection, StallGuard& guard) {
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

void Link::stream(const Key& key, const Plan& plan, const Regions& into, Range range) {
  with_connection([&](Connection& connection, StallGuard& guard) {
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

}  // namespace ascend_kv
