// Records which blocks each live lease allows a reader to read.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "lease_table.h"
#include "protocol.h"

namespace ascend_kv {

// The blocks of one lease. Reads in progress share it, and stop when `ended` is set.
struct AccessGrant {
  std::map<uint64_t, BlockList> sorted_blocks_by_group;
  std::atomic<bool> ended{false};

  // If there is one, the store confirms reads. It answers with this, which a stranger at its port cannot.
  std::optional<Key> receipt;

  // If there is a table, the store takes one claim of the lease, which then has a single group.
  std::shared_ptr<LeaseTable> leases;
  LeaseTable::Id lease_id;
  BlockList blocks_in_order;
  mutable std::atomic<bool> was_claimed{false};

  // Throws if the selection has a block outside the lease. The selection must have passed measure().
  void check(const Selection& selection, const std::vector<uint64_t>& group_of_region) const;
};

// A thread-safe map from a lease's key to its blocks.
class AccessTable {
 public:
  void grant_access(const Key& key, std::map<uint64_t, BlockList> blocks_by_group,
                    std::optional<Key> receipt = {}, std::shared_ptr<LeaseTable> leases = {},
                    LeaseTable::Id lease_id = {});
  // Removes the key, and stops the reads in progress under it.
  void revoke_access(const Key& key);
  std::shared_ptr<const AccessGrant> find(const Key& key) const;

 private:
  mutable std::mutex mutex_;
  std::map<Key, std::shared_ptr<AccessGrant>> by_key_;
};

}  // namespace ascend_kv
