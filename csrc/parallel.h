#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <vector>

namespace ascend_kv {

// Returns how many threads to use for a copy of this size.
// Starting a thread costs about as much as copying 1 MiB.
inline unsigned threads_for(uint64_t bytes, unsigned at_most) {
  constexpr uint64_t kBytesPerThread = 2 << 20;
  return static_cast<unsigned>(std::clamp<uint64_t>(bytes / kBytesPerThread, 1, std::max(at_most, 1u)));
}

// Runs task(0) on this thread and each other index on a new one. It returns or throws only after all tasks
// have ended, because a future from std::async joins when destroyed. So no byte lands afterwards.
template <class Task>
void in_parallel(unsigned count, const Task& task) {
  std::vector<std::future<void>> others;
  for (unsigned index = 1; index < count; ++index)
    others.push_back(std::async(std::launch::async, task, index));
  task(0u);
  for (auto& other : others) other.get();
}

}  // namespace ascend_kv
