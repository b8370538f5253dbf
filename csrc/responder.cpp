#include "responder.h"

#include <sys/eventfd.h>

#include <algorithm>

namespace ascend_kv {
namespace {

void require_local(const Socket& socket) {
  if (!socket.is_local()) throw Error(Fault::Protocol, "this connection does not take that request");
}

}  // namespace

Responder::Responder(Regions regions, std::vector<uint64_t> group_of_region, double stall_s,
                     const std::atomic<bool>& closed)
    : regions_(std::move(regions)),
      group_of_region_(std::move(group_of_region)),
      stall_s_(stall_s),
      closed_(closed),
      events_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!events_) throw_errno(Fault::Capacity, "cannot create an eventfd");
  if (group_of_region_.size() != regions_.size()) throw Error(Fault::Block, "each region needs one group");
  for (const Region& region : regions_) {
    const auto memory = SharedMemory::containing(region.base, region.extent());
    if (!memory) {
      placements_.push_back({Placement::kPrivate, 0});
      continue;
    }
    const auto file =
        static_cast<uint64_t>(std::find(shared_.begin(), shared_.end(), memory) - shared_.begin());
    if (file == shared_.size()) shared_.push_back(memory);
    placements_.push_back({file, static_cast<uint64_t>(region.base - memory->data())});
  }
}

void Responder::close() {
  shared_.clear();
  events_ = Fd();
}

std::vector<std::shared_ptr<Order>> Responder::take_orders() {
  eventfd_t ignored;
  eventfd_read(events_.get(), &ignored);
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Order>> waiting;
  for (const auto& each : std::exchange(orders_, {})) {
    if (auto order = each.lock()) waiting.push_back(std::move(order));
  }
  return waiting;
}

void Responder::answer(Session& session, const std::function<void()>& on_known_key) {
  StallGuard guard(stall_s_, closed_, Fault::Closed);
  std::optional<Exchange> exchange;
  try {
    const Request request = receive_request(session.socket, guard);
    exchange.emplace(Exchange{session, request, access_table_.find(request.key), guard});
    on_known_key();
    switch (request.kind) {
      case RequestKind::ReadBySocket:
      case RequestKind::ReadByRing:
        return read(*exchange);
      case RequestKind::Map:
        return map(*exchange);
      case RequestKind::Claim:
        return claim(*exchange);
      case RequestKind::Confirm:
      case RequestKind::Release:
        return confirm(*exchange);
      case RequestKind::Pack:
        return pack(*exchange);
    }
    throw Error(Fault::Protocol, "this connection does not take that request");
  } catch (const Error& error) {
    if (!(exchange && exchange->is_replying)) send_error_reply(session.socket, error, guard);
    throw;
  }
}

void Responder::read(Exchange& exchange) {
  Session& session = exchange.session;
  const Selection selection = receive_selection(session.socket, exchange.request, exchange.guard);
  Cursor cursor = check(exchange, selection);
  StallGuard guard(stall_s_, exchange.grant->ended, Fault::Lease);
  if (exchange.request.kind == RequestKind::ReadByRing) {
    accept_for_ring(exchange);
    return session.ring->send(cursor, session.socket, guard);
  }
  exchange.is_replying = true;
  session.socket.send(ok_reply(), cursor, guard);
}

void Responder::map(Exchange& exchange) {
  Socket& socket = exchange.session.socket;
  check(exchange, receive_selection(socket, exchange.request, exchange.guard));
  require_local(socket);
  const uint64_t files = shared_.size();
  Batch reply = ok_reply();
  reply.add(&files, sizeof files);
  reply.add(placements_.data(), placements_.size() * sizeof(Placement));
  exchange.is_replying = true;
  socket.send(std::move(reply), exchange.guard);
  for (const auto& memory : shared_) socket.send_file(memory->file(), exchange.guard);
}

void Responder::claim(Exchange& exchange) {
  Session& session = exchange.session;
  const AccessGrant& grant = *exchange.grant;
  const Claimant claimant = receive_claimant(session.socket, exchange.guard);
  Selection selection = receive_selection(session.socket, exchange.request, exchange.guard);
  if (!grant.leases) throw Error(Fault::Protocol, "this lease is claimed at its lease server");
  if (claimant.blocks != grant.blocks_in_order.size()) throw Error(Fault::Block, "block counts differ");
  resolve(selection, grant.blocks_in_order);
  Cursor cursor = check(exchange, selection);
  // The key has now crossed the wire. Further claims must prove that they know the secret.
  if (grant.was_claimed.exchange(true)) throw Error(Fault::Lease, "the key has claimed its lease already");
  session.holder = text_of(claimant.holder);
  grant.leases->claim(grant.lease_id, session.holder, text_of(claimant.name), monotonic_s());
  session.claimed = exchange.grant;

  Batch reply = ok_reply();
  if (selection.slices.empty()) reply.add(grant.blocks_in_order.data(), claimant.blocks * sizeof(uint64_t));
  StallGuard guard(stall_s_, grant.ended, Fault::Lease);
  exchange.is_replying = true;
  session.socket.send(std::move(reply), cursor, guard);
}

// The check after the read. That the key was found is half of it: access is revoked before blocks are reused.
void Responder::confirm(Exchange& exchange) {
  Session& session = exchange.session;
  const AccessGrant& grant = *exchange.grant;
  const bool releases = exchange.request.kind == RequestKind::Release;
  receive_selection(session.socket, exchange.request, exchange.guard);
  if (!grant.receipt) throw Error(Fault::Protocol, "this lease is confirmed by its lease server");
  if (releases) {
    if (std::exchange(session.claimed, nullptr) != exchange.grant) {
      throw Error(Fault::Protocol, "this connection has no claim on the lease");
    }
    grant.leases->release(grant.lease_id, session.holder, monotonic_s());
    if (!grant.leases->is_live(grant.lease_id, monotonic_s()))
      access_table_.revoke_access(exchange.request.key);
  }
  // Endings that nobody waits for are left for the owner's next tick, which spares it the GIL.
  const bool wakes_owner = releases && grant.leases->has_awaited_endings();
  Batch reply = ok_reply();
  reply.add(grant.receipt->data(), grant.receipt->size());
  exchange.is_replying = true;
  session.socket.send(std::move(reply), exchange.guard);
  if (wakes_owner) eventfd_write(events_.get(), 1);
}

void Responder::pack(Exchange& exchange) {
  Socket& socket = exchange.session.socket;
  // The packer checks the chunks, because it alone knows the caches on a device.
  const auto order =
      std::make_shared<Order>(exchange.request.key, receive_chunks(socket, exchange.request, exchange.guard));
  if (socket.is_local()) {
    accept_for_ring(exchange);
  } else {
    socket.send(ok_reply(), exchange.guard);
  }
  // However this ends, the packer must hear of it.
  const std::unique_ptr<Order, void (*)(Order*)> ending(order.get(), [](Order* each) { each->end(); });
  {
    const std::lock_guard lock(mutex_);
    orders_.push_back(order);
  }
  eventfd_write(events_.get(), 1);
  deliver(exchange, *order);
  // Spliced pages show whatever the buffer holds by then. This says that it still held each chunk.
  exchange.guard.record_progress();
  socket.send(ok_reply(), exchange.guard);
}

void Responder::deliver(Exchange& exchange, Order& order) const {
  Session& session = exchange.session;
  StallGuard guard(stall_s_, order.is_stopped(), Fault::Lease);
  for (size_t index = 0; index < order.chunks.size(); ++index) {
    exchange.is_replying = false;
    const Span chunk = order.await_chunk(session.socket, guard);
    const Regions buffer{{chunk.data, 1, chunk.size, chunk.size}};
    const Selection whole{{{0}}, {{0, 0, 0, chunk.size, 1, 0}}};
    Cursor cursor(whole, buffer, {0, chunk.size});
    exchange.is_replying = true;
    if (session.ring) {
      session.socket.send(ok_reply(), guard);
      session.ring->send(cursor, session.socket, guard);
    } else {
      session.socket.send(ok_reply(), cursor, guard);
    }
    char acknowledgement;
    session.socket.receive(&acknowledgement, 1, guard);
    order.note_delivery();
  }
}

// Returns a cursor over the requested bytes. Throws unless all of the selection is leased.
Cursor Responder::check(const Exchange& exchange, const Selection& selection) const {
  const Range range = exchange.request.range;
  if (const uint64_t size = measure(selection, regions_); range.begin > range.end || range.end > size) {
    throw Error(Fault::Protocol, "the requested range lies outside the plan");
  }
  exchange.grant->check(selection, group_of_region_);
  return Cursor(selection, regions_, range);
}

// Replies that the bytes will come through the ring, whose file follows the first such reply.
void Responder::accept_for_ring(Exchange& exchange) const {
  Session& session = exchange.session;
  require_local(session.socket);
  // Before the reply, which can then say that descriptors or memory ran out.
  const auto memory = session.ring ? nullptr : SharedMemory::create(Ring::kBytes, Access::ReadWrite);
  if (memory) session.ring.emplace(memory->file());
  exchange.is_replying = true;
  session.socket.send(ok_reply(), exchange.guard);
  if (memory) session.socket.send_file(memory->file(), exchange.guard);
}

}  // namespace ascend_kv
