#include "engine/workers.h"

#include <atomic>
#include <vector>

#include "engine/memory.h"

namespace im2col {
namespace {

// Scratch is reused between calls, unless a giant kernel made it grow past this.
constexpr Index kKeptScratchBytes = 16 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr Index kMinScratchBytes = 0;
#else
// A whole huge page maps evenly onto the cache's sets, which scattered small pages do not.
constexpr Index kMinScratchBytes = 2 << 20;
#endif

struct alignas(2 * kLineBytes) Share {
  std::atomic<Index> unclaimed;
  std::atomic<Index> back;
  Index front;
};

// Each thread has a run of neighbouring units. One that finishes early takes units from the far
// end of the others' runs, so cores of unequal speed end together.
class StealingQueue final : public UnitQueue {
 public:
  StealingQueue(std::span<Share> shares, Index owner) : shares_(shares), owner_(owner) {}

  bool next(Index& unit) override {
    if (shares_.size() == 1) return (unit = shares_[0].front++) <= shares_[0].back.load();
    for (; emptied_ < std::ssize(shares_); ++emptied_) {
      Share& share = shares_[(owner_ + emptied_) % shares_.size()];
      if (share.unclaimed.fetch_sub(1, std::memory_order_relaxed) <= 0) continue;
      unit = emptied_ == 0 ? share.front++ : share.back.fetch_sub(1, std::memory_order_relaxed);
      return true;
    }
    return false;
  }

 private:
  std::span<Share> shares_;
  Index owner_;
  Index emptied_ = 0;
};

}  // namespace

void share_units(Index units, Index workers, ThreadPool pool,
                 const std::function<void(Index, UnitQueue&)>& work) {
  // An aligned allocation takes as long as a small layer.
  Share lone;
  std::vector<Share> several(workers > 1 ? workers : 0);
  const std::span<Share> shares = workers > 1 ? several : std::span(&lone, 1);
  for (Index i = 0; i < workers; ++i) {
    const Index begin = units * i / workers, end = units * (i + 1) / workers;
    shares[i].unclaimed.store(end - begin, std::memory_order_relaxed);
    shares[i].back.store(end - 1, std::memory_order_relaxed);
    shares[i].front = begin;
  }
  const auto start = [&](Index worker) {
    StealingQueue queue(shares, worker);
    work(worker, queue);
  };
  workers == 1 ? start(0) : pool(workers, std::ref(start));
}

void run_units(Kernel kernel, const Job& job, Index units, ThreadPool pool) {
  thread_local std::vector<Buffer> kept_scratch;
  std::vector<Buffer>& scratch = kept_scratch;  // the workers must see this thread's
  const Index workers = min(job.schedule.threads, units);
  scratch.resize(max(workers, std::ssize(scratch)));
  for (Index i = 0; i < workers; ++i)
    scratch[i].reserve(max(job.schedule.workspace.bytes, kMinScratchBytes));
  const auto work = [&](Index worker, UnitQueue& queue) {
    kernel(job, scratch[worker].data(), queue);
  };
  share_units(units, workers, pool, std::ref(work));
  for (Buffer& buffer : scratch) buffer.trim(kKeptScratchBytes);
}

}  // namespace im2col
