#include "access_table.h"

#include <algorithm>
#include <set>

namespace ascend_kv {

void AccessGrant::check(const Selection& selection, const std::vector<uint64_t>& group_of_region) const {
  std::set<std::pair<uint64_t, uint64_t>> checked;
  for (const Slice& slice : selection.slices) {
    const uint64_t group = group_of_region[slice.region];
    if (!checked.emplace(group, slice.list).second) continue;
    const auto granted = sorted_blocks_by_group.find(group);
    for (const uint64_t block : selection.lists[slice.list]) {
      if (granted == sorted_blocks_by_group.end() ||
          !std::binary_search(granted->second.begin(), granted->second.end(), block)) {
        throw Error(Fault::Block, "block " + std::to_string(block) + " of cache " +
                                      std::to_string(slice.region) + " is not in the lease");
      }
    }
  }
}

void AccessTable::grant_access(const Key& key, std::map<uint64_t, BlockList> blocks_by_group,
                               std::optional<Key> receipt, std::shared_ptr<LeaseTable> leases,
                               LeaseTable::Id lease_id) {
  auto grant = std::make_shared<AccessGrant>();
  grant->receipt = receipt;
  if (leases && blocks_by_group.size() == 1) {
    grant->leases = std::move(leases);
    grant->lease_id = std::move(lease_id);
    grant->blocks_in_order = blocks_by_group.begin()->second;
  }
  for (auto& [group, blocks] : blocks_by_group) std::sort(blocks.begin(), blocks.end());
  grant->sorted_blocks_by_group = std::move(blocks_by_group);
  const std::lock_guard lock(mutex_);
  by_key_.emplace(key, std::move(grant));
}

void AccessTable::revoke_access(const Key& key) {
  const std::lock_guard lock(mutex_);
  if (const auto entry = by_key_.extract(key)) entry.mapped()->ended = true;
}

std::shared_ptr<const AccessGrant> AccessTable::find(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto entry = by_key_.find(key);
  if (entry == by_key_.end()) throw Error(Fault::Lease, "the store holds no such lease; it has ended");
  return entry->second;
}

}  // namespace ascend_kv
