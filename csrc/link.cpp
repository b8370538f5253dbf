#include "link.h"

#include "copy.h"
#include "parallel.h"

namespace ascend_kv {
namespace {

// Up to here one trip through the socket beats waking both ends of a ring.
constexpr uint64_t kRingFrom = 32 << 10;

// The share of its time that a stream spends on a core.
constexpr double kCrowdedBelow = 0.65;

int64_t thread_cpu_ns() {
  timespec used;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return int64_t{used.tv_sec} * 1'000'000'000 + used.tv_nsec;
}

struct Counted {
  explicit Counted(std::atomic<unsigned>& counter) : count(counter) { ++count; }
  ~Counted() { --count; }

  std::atomic<unsigned>& count;
};

}  // namespace

bool Link::View::covers(const Selection& selection) const {
  return std::all_of(selection.strips.begin(), selection.strips.end(),
                     [this](const Strip& strip) { return regions[strip.region].base != nullptr; });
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
  Patience patience(stall_s_, closed_, Fault::Closed);
  patience.require_wanted();
  std::optional<Connection> connection = take_idle();
  try {
    if (connection) use(*connection, patience);
  } catch (const Error& error) {
    // A firewall or the server may have dropped it while it was idle, and reading again is harmless.
    if (error.fault != Fault::Peer) throw;
    connection.reset();
    patience.progressed();
  }
  if (!connection) {
    connection = Connection{Socket::connect(host_, port_, patience), nullptr};
    use(*connection, patience);
  }
  const std::lock_guard lock(mutex_);
  if (!closed_) idle_.push_back(std::move(*connection));
}

void Link::read(const Key& key, const Plan& plan, const Regions& into) {
  const Counted in_use(reads_);
  const uint64_t size = measure(plan, remote_, into);
  if (is_local()) {
    const auto shared = view(key);
    if (shared->covers(plan.source)) return copy(plan, shared->regions, into, threads_, closed_);
  }
  // On one host each stream keeps a core busy at both ends, and stalls whenever either end loses its core.
  // So where cores are short, a second stream fills the gaps; elsewhere it only gets in the way.
  const unsigned usual = threads_for(size, on_this_host_ ? threads_ / 2 : threads_);
  const unsigned streams = is_crowded_ ? threads_for(size, threads_) : usual;
  const uint64_t share = (size / streams + 4095) / 4096 * 4096;
  const auto began = Clock::now();
  std::atomic<int64_t> busy_ns{0};
  in_parallel(streams, [&](unsigned index) {
    busy_ns -= thread_cpu_ns();
    stream(key, plan, into, {index * share, index + 1 == streams ? size : (index + 1) * share});
    busy_ns += thread_cpu_ns();
  });
  if (threads_for(size, threads_) > usual) {
    is_crowded_ = std::chrono::nanoseconds(busy_ns) < kCrowdedBelow * usual * (Clock::now() - began);
  }
}

bool Link::alive() {
  const std::lock_guard lock(mutex_);
  idle_.remove_if([](const Connection& connection) { return connection.socket.readable(0); });
  return !idle_.empty() || reads_ > 0;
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

std::shared_ptr<const Link::View> Link::view(const Key& key) {
  if (const std::lock_guard lock(mutex_); view_) return view_;
  std::shared_ptr<const View> fresh;
  with_connection([&](Connection& connection, Patience& patience) {
    ask(connection.socket, Verb::Map, key, {0, 0}, {}, patience);
    fresh = receive_view(connection.socket, patience);
  });
  const std::lock_guard lock(mutex_);
  if (!closed_) view_ = fresh;
  return fresh;
}

std::shared_ptr<const Link::View> Link::receive_view(Socket& socket, Patience& patience) const {
  uint64_t count;
  std::vector<Placement> placements(remote_.size());
  socket.receive(&count, sizeof count, patience);
  socket.receive(placements.data(), placements.size() * sizeof(Placement), patience);
  if (count > remote_.size()) throw Error(Fault::Protocol, "the peer has more shared files than caches");

  auto view = std::make_shared<View>();
  std::vector<const Mapping*> files;
  while (files.size() < count) {
    files.push_back(&view->mappings.emplace_back(socket.receive_file(patience), Access::ReadOnly));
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
  with_connection([&](Connection& connection, Patience& patience) {
    Socket& socket = connection.socket;
    const Verb verb = is_local() && range.size() > kRingFrom ? Verb::ReadByRing : Verb::ReadBySocket;
    ask(socket, verb, key, range, plan.source, patience);
    Walk walk(plan.destination, into, range);
    if (verb == Verb::ReadBySocket) return socket.receive(walk, patience);
    if (!connection.ring) connection.ring = std::make_unique<Ring>(socket.receive_file(patience));
    connection.ring->receive(walk, socket, patience);
  });
}

}  // namespace ascend_kv
