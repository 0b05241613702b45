// Shares units of work out over threads, and gives each thread its scratch memory.
#pragma once

#include <functional>

#include "kernels/job.h"

namespace im2col {

// Calls body(i) once for each i < count, in parallel if it can.
using ThreadPool = void (*)(Index count, const std::function<void(Index)>& body);

// Calls work(worker, its queue) for each worker. Between them, the queues hold units [0, units).
void share_units(Index units, Index workers, ThreadPool pool,
                 const std::function<void(Index, UnitQueue&)>& work);

// Runs units [0, units) of the job. All allocation happens on the calling thread, first.
void run_units(Kernel kernel, const Job& job, Index units, ThreadPool pool);

}  // namespace im2col
