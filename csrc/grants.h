// Which blocks each live lease lets a reader have.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "protocol.h"

namespace ascend_kv {

struct Grant {
  std::map<uint64_t, BlockList> sorted_blocks_by_group;
  std::atomic<bool> ended{false};

  // Throws if the selection, already measured, picks a block that is not ours to give.
  void check(const Selection& selection, const std::vector<uint64_t>& group_of_region) const;
};

class Grants {
 public:
  void admit(const Key& key, std::map<uint64_t, BlockList> blocks_by_group);
  // Also stops the reads that are under way.
  void dismiss(const Key& key);
  std::shared_ptr<const Grant> find(const Key& key) const;

 private:
  mutable std::mutex mutex_;
  std::map<Key, std::shared_ptr<Grant>> by_key_;
};

}  // namespace ascend_kv
