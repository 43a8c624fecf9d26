// Runs parallel loops on a pool of threads, and keeps each caller's scratch memory.
//
// The pool is not XLA's, because a kernel that waits on that one can deadlock with several devices. It is not OpenMP's,
// because a second OpenMP runtime beside torch's can crash a process.

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace jblend {
namespace {

// A decode step starts a loop every few tens of microseconds, and waking a thread takes about as long.
constexpr auto kStayAwake = std::chrono::microseconds(300);

// One parallel loop, as `run_tasks` is given it.
struct Loop {
  void (*body)(const void*, int64_t, int);
  const void* context;
  std::fenv_t rounding;  // XLA flushes denormals to zero, and a result must not depend on the thread that made it
};

// The tasks [next, stop) that one thread has left. It has a cache line to itself.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t stop;
};

// Threads that run one loop at a time, and steal each other's tasks once their own are done.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) std::thread([this, thread] { serve(thread); }).detach();
    } catch (const std::system_error&) {
      // The threads that did start take over the shares of the others.
    }
  }

  // Runs the loop, or returns false if another caller has the pool.
  // The caller works too, and never waits for a thread that has not joined in.
  bool try_run(int64_t tasks, const Loop& loop) {
    if (taken_.exchange(true)) return false;
    const int64_t threads = shares_.size();
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next = tasks * thread / threads;
      shares_[thread].stop = tasks * (thread + 1) / threads;
    }
    loop_ = &loop;
    ++loops_started_;
    if (sleeping_ > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    work(loop, 0);
    loop_ = nullptr;
    while (working_ > 0) std::this_thread::yield();
    taken_ = false;
    return true;
  }

 private:
  // Does this thread's own share, and then what is left of the others'.
  void work(const Loop& loop, int thread) {
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(thread + turn) % shares_.size()];
      while (share.next < share.stop) {
        const int64_t task = share.next++;
        if (task < share.stop) loop.body(loop.context, task, thread);
      }
    }
  }

  // Joins in every loop that starts. This is a worker thread's whole life.
  void serve(int thread) {
    for (uint64_t seen = 0;;) {
      wait_for_a_loop_after(seen);
      seen = loops_started_;
      ++working_;
      if (const Loop* loop = loop_) {
        std::fesetenv(&loop->rounding);
        work(*loop, thread);
      }
      --working_;
    }
  }

  // Waits until more than `seen` loops have started: spinning for kStayAwake, and then asleep.
  void wait_for_a_loop_after(uint64_t seen) {
    const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
    while (std::chrono::steady_clock::now() < bedtime) {
      if (loops_started_ != seen) return;
      std::this_thread::yield();  // XLA's own threads may want this core
    }
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleeping_;
    wake_.wait(lock, [&] { return loops_started_ != seen; });
    --sleeping_;
  }

  std::vector<Share> shares_;
  std::atomic<bool> taken_{false};
  std::atomic<const Loop*> loop_{nullptr};
  std::atomic<uint64_t> loops_started_{0};
  std::atomic<int> working_{0}, sleeping_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Returns how many cores this process may run on.
int allowed_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  const int count = std::thread::hardware_concurrency();
  return count > 0 ? count : 1;
}

// Returns `allowed_cores`, capped by a container's CPU quota, which more spinning threads would use up.
int usable_cores() {
  int64_t quota = 0, period = 0;
  const bool limited = bool(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) && quota > 0 && period > 0;
  return limited ? std::min<int64_t>(allowed_cores(), (quota + period - 1) / period) : allowed_cores();
}

}  // namespace

int thread_count() {
  static const int count = usable_cores();
  return count;
}

void run_tasks(int64_t tasks, void (*body)(const void*, int64_t, int), const void* context) {
  static Pool* pool = new Pool(thread_count());  // never destroyed, since its threads outlive `main`
  Loop loop{body, context, {}};
  std::fegetenv(&loop.rounding);
  if (tasks > 1 && pool->try_run(tasks, loop)) return;
  for (int64_t task = 0; task < tasks; ++task) body(context, task, 0);
}

void* scratch(size_t bytes) {
  thread_local std::unique_ptr<void, void (*)(void*)> memory(nullptr, std::free);
  thread_local size_t capacity = 0;
#ifdef __SANITIZE_ADDRESS__
  constexpr size_t kUnit = 64;
  capacity = 0;  // a block of the exact size shows an overrun
#else
  constexpr size_t kUnit = 2 << 20;  // in huge pages the panels fill L2 evenly, which makes products 5% faster
#endif
  bytes = (bytes / kUnit + 1) * kUnit;
  if (bytes > capacity) {
    memory.reset(std::aligned_alloc(kUnit, bytes));
    capacity = memory ? bytes : 0;
#ifdef MADV_HUGEPAGE
    madvise(memory.get(), capacity, MADV_HUGEPAGE);
#endif
  }
  return memory.get();
}

}  // namespace jblend
