#pragma once

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <future>
#include <list>
#include <thread>

namespace ascend_kv {

// Returns how many threads to use for a copy of this size.
// Starting a thread costs about as much as copying 1 MiB.
inline unsigned threads_for(uint64_t bytes, unsigned at_most) {
  constexpr uint64_t kBytesPerThread = 2 << 20;
  return static_cast<unsigned>(std::clamp<uint64_t>(bytes / kBytesPerThread, 1, std::max(at_most, 1u)));
}

// Moves a thread to another of its cores, if it is on `core`, and leaves it free to come back.
inline void move_off(pthread_t thread, int core) {
  cpu_set_t allowed;
  if (core < 0 || core >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed) < 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(static_cast<size_t>(core), &others);
  if (pthread_setaffinity_np(thread, sizeof others, &others) == 0) {
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
  }
}

// A task on a thread of its own, which is joined when this is destroyed.
class Helper {
 public:
  // Linux often queues a new thread behind its parent for some milliseconds, though another core is idle.
  explicit Helper(std::packaged_task<void()> task)
      : outcome_(task.get_future()),
        thread_([run = std::move(task), placed = placed_.get_future()]() mutable {
          run();
          placed.wait();  // the id of a thread that has ended would stand for its parent
        }) {
    move_off(thread_.native_handle(), sched_getcpu());
    placed_.set_value();
  }
  ~Helper() { thread_.join(); }

  void finish() { outcome_.get(); }

 private:
  std::promise<void> placed_;
  std::future<void> outcome_;
  std::thread thread_;
};

// Runs task(0) on this thread and each other index on a new one. It returns or throws only after all tasks
// have ended, so no byte lands afterwards.
template <class Task>
void in_parallel(unsigned count, const Task& task) {
  std::list<Helper> others;
  for (unsigned index = 1; index < count; ++index) {
    others.emplace_back(std::packaged_task<void()>([&task, index] { task(index); }));
  }
  task(0u);
  for (Helper& other : others) other.finish();
}

}  // namespace ascend_kv
