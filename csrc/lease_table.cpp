#include "lease_table.h"

#include <algorithm>
#include <utility>

#include "error.h"

namespace ascend_kv {
namespace {

constexpr size_t kEndingsKept = 1 << 13;
constexpr size_t kReadersKept = 4096;

const char* cause_of(Ending ending) {
  if (ending == Ending::Released) return "the ticket is spent: its lease was already released";
  return ending == Ending::Expired ? "the lease expired" : "the lease was revoked by its owner";
}

bool contains(const std::vector<LeaseTable::Id>& ids, const LeaseTable::Id& id) {
  return std::find(ids.begin(), ids.end(), id) != ids.end();
}

}  // namespace

double LeaseTable::Lease::deadline() const {
  if (holders.empty()) return unclaimed_until;
  double held_until = holders.begin()->second.until;
  for (const auto& [id, holder] : holders) held_until = std::max(held_until, holder.until);
  held_until = std::min(held_until, at_the_latest);
  return outlives_claims ? std::max(held_until, unclaimed_until) : held_until;
}

void LeaseTable::open(const Id& id, double first_term_s, bool outlives_claims, bool exclusive, double now) {
  const std::lock_guard lock(mutex_);
  const double until = now + first_term_s, at_the_latest = now + std::max(cap_s_, first_term_s);
  const auto due = due_.emplace(until, id).first;
  live_.emplace(id, Lease{until, at_the_latest, outlives_claims, exclusive, {}, {}, due});
}

bool LeaseTable::is_live(const Id& id, double now) {
  const std::lock_guard lock(mutex_);
  return find(id, now);
}

void LeaseTable::confirm(const Id& id, double now) {
  const std::lock_guard lock(mutex_);
  require(id, now);
}

void LeaseTable::claim(const Id& id, const Id& holder, const std::string& name, double now) {
  const std::lock_guard lock(mutex_);
  Lease& lease = require(id, now);
  if (contains(lease.releasers, holder)) return;  // a late copy of an old claim
  if (!lease.holders.count(holder)) {
    if (lease.exclusive && !lease.holders.empty())
      throw Error(Fault::Lease, "another reader holds the lease");
    if (lease.holders.size() + lease.releasers.size() >= kMaxHolders) {
      throw Error(Fault::Capacity,
                  "the lease has had " + std::to_string(kMaxHolders) + " holders, which is the limit");
    }
    count_claim(name, now);
  }
  lease.holders.try_emplace(holder, Holder{name, now, now}).first->second.until = now + term_s_;
  reschedule(lease);
}

bool LeaseTable::renew(const Id& id, const Id& holder, double now) {
  const std::lock_guard lock(mutex_);
  Lease* lease = find(id, now);
  if (!lease || !lease->holders.count(holder)) return false;
  lease->holders.at(holder).until = now + term_s_;
  return true;
}

void LeaseTable::release(const Id& id, const Id& holder, double now) {
  const std::lock_guard lock(mutex_);
  const auto ended = ended_.find(id);
  if (ended != ended_.end() && contains(ended->second.releasers, holder)) return;
  Lease& lease = require(id, now);
  if (lease.holders.count(holder)) {
    lease.releasers.push_back(holder);
    let_go(id, lease, holder);
  } else if (lease.outlives_claims && !contains(lease.releasers, holder)) {
    throw Error(Fault::Lease, "the claim has lapsed, so the lease may go to another reader");
  }
}

void LeaseTable::abandon(const Id& id, const Id& holder, double now) {
  const std::lock_guard lock(mutex_);
  Lease& lease = require(id, now);
  // Tensors sent in order must expire in order, or their gap would be reported in the wrong place.
  if (lease.holders.count(holder) && !lease.outlives_claims) {
    lease.unclaimed_until = std::max(lease.unclaimed_until, std::min(now + term_s_, lease.at_the_latest));
  }
  let_go(id, lease, holder);
}

void LeaseTable::discard(const Id& id, double now) {
  const std::lock_guard lock(mutex_);
  if (const Lease* lease = find(id, now); lease && lease->holders.empty()) end(id, Ending::Released);
}

void LeaseTable::revoke(const Id& id, double now) {
  const std::lock_guard lock(mutex_);
  if (find(id, now)) end(id, Ending::Revoked);
}

void LeaseTable::expire(double now) {
  const std::lock_guard lock(mutex_);
  while (!due_.empty() && due_.begin()->first <= now) {
    if (Lease* lease = find(Id(due_.begin()->second), now)) reschedule(*lease);
  }
}

bool LeaseTable::watch(const Id& id, double now) {
  const std::lock_guard lock(mutex_);
  Lease* lease = find(id, now);
  if (lease) lease->is_watched = true;
  return lease;
}

bool LeaseTable::has_awaited_endings() {
  const std::lock_guard lock(mutex_);
  return has_awaited_endings_;
}

std::vector<std::pair<LeaseTable::Id, Ending>> LeaseTable::take_endings() {
  const std::lock_guard lock(mutex_);
  has_awaited_endings_ = false;
  return std::exchange(unannounced_, {});
}

double LeaseTable::deadline(const Id& id, double now) {
  const std::lock_guard lock(mutex_);
  return require(id, now).deadline();
}

std::map<LeaseTable::Id, LeaseTable::Holder> LeaseTable::holders(const Id& id, double now) {
  const std::lock_guard lock(mutex_);
  return require(id, now).holders;
}

std::unordered_map<std::string, LeaseTable::Reader> LeaseTable::readers() {
  const std::lock_guard lock(mutex_);
  return readers_;
}

// Returns the lease if it is live. It looks at the time, so that no answer waits for expire().
LeaseTable::Lease* LeaseTable::find(const Id& id, double now) {
  const auto entry = live_.find(id);
  if (entry == live_.end()) return nullptr;
  Lease& lease = entry->second;
  if (lease.deadline() <= now) {
    end(id, Ending::Expired);
    return nullptr;
  }
  for (auto holder = lease.holders.begin(); holder != lease.holders.end();) {
    holder = holder->second.until <= now ? lease.holders.erase(holder) : std::next(holder);
  }
  return &lease;
}

LeaseTable::Lease& LeaseTable::require(const Id& id, double now) {
  if (Lease* lease = find(id, now)) return *lease;
  const auto ended = ended_.find(id);
  if (ended != ended_.end()) throw Error(Fault::Lease, cause_of(ended->second.ending));
  throw Error(Fault::Lease, "unknown lease: the ticket is forged, or its lease ended long ago");
}

void LeaseTable::let_go(const Id& id, Lease& lease, const Id& holder) {
  lease.holders.erase(holder);
  if (!lease.releasers.empty() && lease.holders.empty()) return end(id, Ending::Released);
  reschedule(lease);
}

void LeaseTable::reschedule(Lease& lease) {
  auto entry = due_.extract(lease.due);
  entry.value().first = lease.deadline();
  lease.due = due_.insert(std::move(entry)).position;
}

void LeaseTable::end(const Id& id, Ending ending) {
  unannounced_.emplace_back(id, ending);
  const auto entry = live_.extract(id);
  due_.erase(entry.mapped().due);
  has_awaited_endings_ |= entry.mapped().is_watched;
  ended_.insert_or_assign(id, Ended{ending, entry.mapped().releasers});
  ended_in_order_.push_back(id);
  if (ended_in_order_.size() > kEndingsKept) {
    ended_.erase(ended_in_order_.front());
    ended_in_order_.pop_front();
  }
}

void LeaseTable::count_claim(const std::string& name, double now) {
  Reader& reader = readers_[name];
  reader = {reader.claims + 1, now};
  if (readers_.size() <= kReadersKept) return;
  readers_.erase(std::min_element(readers_.begin(), readers_.end(), [](const auto& a, const auto& b) {
    return a.second.last < b.second.last;
  }));
}

}  // namespace ascend_kv
