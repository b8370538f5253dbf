// The binding of the reader's side: links, their transfers, and the queue that starts those without the GIL.
#include <semaphore.h>

#include "link.h"
#include "module.h"
#include "parallel.h"

namespace ascend_kv {
namespace {

using Copies = std::vector<py::tuple>;

// A counting semaphore. Unlike a condition variable, it can be destroyed in a forked child that has lost its
// waiters.
class Semaphore {
 public:
  Semaphore() { sem_init(&count_, 0, 0); }
  Semaphore(const Semaphore&) = delete;
  Semaphore& operator=(const Semaphore&) = delete;
  ~Semaphore() { sem_destroy(&count_); }

  void post() { sem_post(&count_); }
  bool try_wait() { return sem_trywait(&count_) == 0; }

  // A signal makes it give up early.
  bool wait(double timeout_s) {
    using namespace std::chrono;
    const auto until = system_clock::now().time_since_epoch() + duration<double>(timeout_s);
    const int64_t ns = duration_cast<nanoseconds>(until).count();
    const timespec deadline{ns / 1'000'000'000, ns % 1'000'000'000};
    return sem_timedwait(&count_, &deadline) == 0;
  }

 private:
  sem_t count_;
};

// A transfer with its link and its outcome. It runs once, on the first thread that asks.
struct Job : Transfer {
  void run() noexcept {
    if (has_run) return;
    has_run = true;
    began_at = monotonic_s();
    try {
      link->pull(*this, into);
    } catch (...) {
      error = std::current_exception();
    }
  }

  std::shared_ptr<Link> link;
  Regions into;
  uint64_t size = 0;
  bool has_run = false;
  double began_at = 0;
  std::exception_ptr error;
  std::shared_ptr<Semaphore> settled = std::make_shared<Semaphore>();
};

// Like queue.SimpleQueue, for a KeyedExecutor's tasks. A worker that takes a task runs the jobs of its head
// start before it asks for the GIL.
class TaskQueue {
 public:
  void put(py::object task) {
    Jobs jobs = task.is_none() ? Jobs() : task.attr("head_start").cast<Jobs>();
    {
      const std::lock_guard lock(mutex_);
      entries_.push_back({std::move(task), std::move(jobs)});
    }
    count_.post();
  }

  py::object get(double timeout_s) {
    std::optional<Entry> entry;
    {
      const py::gil_scoped_release unlocked;
      // This worker's last task is settled, and the GIL is free: only now is its waiter woken.
      thread_local std::shared_ptr<Semaphore> of_last_task;
      if (of_last_task) std::exchange(of_last_task, nullptr)->post();
      if (count_.wait(timeout_s) && !entry.emplace(pop()).jobs.empty()) {
        of_last_task = entry->jobs.front()->settled;
        run_all(entry->jobs);
      }
    }
    return entry ? std::move(entry->task) : raise_empty();
  }

  py::object get_nowait() { return count_.try_wait() ? pop().task : raise_empty(); }

 private:
  using Jobs = std::vector<std::shared_ptr<Job>>;

  // Moving one needs no GIL, because no count of references changes.
  struct Entry {
    py::object task;
    Jobs jobs;
  };

  Entry pop() {
    const std::lock_guard lock(mutex_);
    Entry entry = std::move(entries_.front());
    entries_.pop_front();
    return entry;
  }

  static void run_all(const Jobs& jobs) {
    try {
      in_parallel(static_cast<unsigned>(jobs.size()), [&](unsigned at) { jobs[at]->run(); });
    } catch (const std::exception&) {
      // No thread could be started. The task runs the jobs that are left.
    }
  }

  [[noreturn]] static py::object raise_empty() {
    PyErr_SetNone(py::module_::import("queue").attr("Empty").ptr());
    throw py::error_already_set();
  }

  Semaphore count_;
  std::mutex mutex_;
  std::deque<Entry> entries_;
};

std::vector<Plan> to_plans(const std::vector<Copies>& parts) {
  std::vector<Plan> plans;
  for (const Copies& copies : parts) plans.push_back(to_plan(copies));
  return plans;
}

std::shared_ptr<Job> prepare(std::shared_ptr<Link> link, const std::string& key, const std::string& receipt,
                             const std::vector<Copies>& parts, bool is_packed, const RegionTable& into,
                             const std::optional<std::tuple<std::string, std::string, uint64_t>>& claimant) {
  auto job = std::make_shared<Job>();
  job->link = std::move(link);
  job->key = to_key(key);
  job->receipt = to_key(receipt);
  job->parts = to_plans(parts);
  job->is_packed = is_packed;
  job->into = into.regions;
  for (const Plan& part : job->parts) job->size += measure(part.destination, job->into);
  if (claimant) {
    const auto& [holder, name, blocks] = *claimant;
    Claimant& padded = job->claimant.emplace(Claimant{{}, {}, blocks});
    holder.copy(padded.holder.data(), padded.holder.size());
    name.copy(padded.name.data(), padded.name.size());
  }
  return job;
}

}  // namespace

void bind_reader(py::module_& module) {
  py::class_<Semaphore, std::shared_ptr<Semaphore>>(module, "Semaphore")
      .def("wait", &Semaphore::wait, WithoutGil());

  py::class_<Job, std::shared_ptr<Job>>(module, "Transfer")
      .def_readonly("size", &Job::size)
      .def_readonly("settled", &Job::settled)
      .def_readonly("began_at", &Job::began_at)
      .def_property_readonly("has_read", [](const Job& job) { return job.has_read.load(); })
      .def("finish", [](Job& job) {
        if (!job.has_run) {
          const py::gil_scoped_release unlocked;
          job.run();
        }
        if (job.error) std::rethrow_exception(job.error);
      });

  py::class_<TaskQueue>(module, "TaskQueue")
      .def(py::init())
      .def("put", &TaskQueue::put)
      .def("get", &TaskQueue::get, py::arg("timeout"))
      .def("get_nowait", &TaskQueue::get_nowait);

  py::class_<Link::PackedRead>(module, "PackedRead")
      .def("receive",
           [](Link::PackedRead& read, const Copies& copies, const RegionTable& into) {
             const Plan plan = to_plan(copies);
             const py::gil_scoped_release unlocked;
             read.receive(plan.destination, into.regions);
           })
      .def("close", &Link::PackedRead::close);

  py::class_<Link, std::shared_ptr<Link>>(module, "Link")
      .def(py::init([](std::string host, uint16_t port, const RegionTable& remote, unsigned threads,
                       double stall_s, bool on_this_host) {
        return std::make_shared<Link>(std::move(host), port, remote.regions, threads, stall_s, on_this_host);
      }))
      .def("read",
           [](Link& link, const std::string& key, const Copies& copies, const RegionTable& into) {
             const Plan plan = to_plan(copies);
             const Key lease = to_key(key);
             const py::gil_scoped_release unlocked;
             link.read(lease, plan, into.regions);
           })
      .def("prepare", &prepare)
      .def(
          "order",
          [](Link& link, const std::string& key, const std::vector<Copies>& chunks) {
            const std::vector<Plan> plans = to_plans(chunks);
            const Key lease = to_key(key);
            const py::gil_scoped_release unlocked;
            return std::make_unique<Link::PackedRead>(link, lease, plans);
          },
          py::keep_alive<0, 1>())
      .def("alive", &Link::alive)
      .def("drop_idle", &Link::drop_idle)
      .def("close", &Link::close, WithoutGil());
}

}  // namespace ascend_kv
