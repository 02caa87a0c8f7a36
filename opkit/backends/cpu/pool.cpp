// The thread pool. Waking a sleeping thread takes longer than adding 65,536 floats, so a worker
// watches for the next job for about a millisecond before it sleeps. It keeps offering its core
// meanwhile, because the threads of NumPy's BLAS want the same cores.

namespace ok {

// Alone on its cache line, or a write to a neighbour would take the line from those who watch it.
struct alignas(64) Shared {
  int64 value;
  int64 get() const { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
  int64 swap(int64 other) { return __atomic_exchange_n(&value, other, __ATOMIC_SEQ_CST); }
  int64 add(int64 amount) { return __atomic_fetch_add(&value, amount, __ATOMIC_SEQ_CST); }
};

constexpr int max_threads = 256;
constexpr int watch_rounds = 600;
constexpr int64 work_per_thread = 98304;  // with less, handing it over costs more than it saves
constexpr int64 least_chunk = 49152, most_chunk = 1048576;  // the work that a thread claims at once

static int64 thread_limit = 1;
static int64 started = 1;  // thread 0 is whoever calls
static Shared busy;        // whether a job has the pool
static Shared ticket;      // which job is open, and for how many threads: serial << 16 | threads
static Shared inside;      // workers that may be touching the open job
static struct alignas(64) { const Job* job; const int64* words; int64 chunk, serial; } open;
static Shared claimed[max_threads];  // how far each thread's share of the items has been taken
static Shared crash;                 // the Reason for which a worker left the open job
static struct { Shared asleep; void* bell; Thread* thread; } workers[max_threads];
static bool is_watched;  // whether the main thread's watchdog has been started

// The task is `run_tiles` of loop.cpp, or `opkit_task` of kernel.h. job.h explains its parameters.
static void perform(const Job& job, const int64* words, Range items) {
  job.task(reinterpret_cast<const int64*>(&job + 1), words, items);
}

// How many threads are worth waking, and how many items each claims at once: enough to be worth the
// claim, and few enough that the threads end together.
struct Sharing { int64 threads, chunk; };
static Sharing sharing(const Job& job) {
  const int64 threads = minimum(job.count, job.work / work_per_thread);
  const double chunk_work = minimum(maximum(job.work / 6, least_chunk), most_chunk);
  return {threads, maximum<int64>(1, job.count * (chunk_work / maximum<int64>(job.work, 1)) + 0.5)};
}

static int64 share_start(const Job& job, int64 thread, int64 threads) {
  return job.count / threads * thread + minimum(thread, job.count % threads);
}

// A thread starts on its own share, which its cache may hold from the call before. Then it helps
// with the others', so one that is late or has lost its core holds nobody up.
static void work(int64 self, int64 threads) {
  const Job& job = *open.job;
  for (int64 turn = 0; turn < threads; ++turn) {
    const int64 owner = (self + turn) % threads, end = share_start(job, owner + 1, threads);
    for (int64 begin; (begin = claimed[owner].add(open.chunk)) < end;) {
      perform(job, open.words, {begin, minimum(begin + open.chunk, end)});
    }
  }
}

// Whether `is_ready` came true in a microsecond or two. If not, another thread may have the core.
template <class Test> static bool soon(Test is_ready) {
  for (int spin = 0; spin < 50; ++spin) {
    if (is_ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  yield();
  return false;
}

static void serve(void* number) {
  const int64 self = reinterpret_cast<int64>(number);
  int64 served = 0, seen = 0;
  Thread thread;
  adopt(thread);
  __atomic_store_n(&workers[self].thread, &thread, __ATOMIC_SEQ_CST);
  const auto is_wanted = [&] { return (seen = ticket.get()) != served && self < (seen & 0xffff); };
  for (int idle = 0;; ++idle) {
    if (soon(is_wanted)) {
      inside.add(1);
      const bool is_open = ticket.get() == seen;  // it may have closed before we were counted
      const int reason = is_open ? guarded(nullptr, [&] { work(self, seen & 0xffff); }) : 0;
      if (reason > 0) crash.swap(reason);
      inside.add(-1);
      served = seen, idle = 0;
    } else if (idle >= watch_rounds) {
      workers[self].asleep.swap(1);
      // Whoever else clears the flag rings the bell, and every ring must be heard.
      if (!is_wanted() || !workers[self].asleep.swap(0)) python.acquire(workers[self].bell, 1);
      idle = 0;
    }
  }
}

// How many threads there are to use, which is fewer than wanted if the system refuses one.
static int64 start_workers(int64 wanted) {
  for (; started < wanted; ++started) {
    auto& worker = workers[started];
    worker = {{0}, python.new_lock(), nullptr};
    if (!worker.bell || !python.acquire(worker.bell, 0)) break;
    if (python.start_thread(serve, reinterpret_cast<void*>(started)) == -1ul) break;
  }
  return minimum(started, wanted);
}

static void stop_workers() {
  ticket.swap(0);
  __atomic_store_n(&is_stopping, true, __ATOMIC_SEQ_CST);
  while (!soon([] { return inside.get() == 0; })) {
    for (int64 k = 1; k < started; ++k) {
      if (Thread* thread = __atomic_load_n(&workers[k].thread, __ATOMIC_SEQ_CST)) nudge(*thread);
    }
  }
  __atomic_store_n(&is_stopping, false, __ATOMIC_SEQ_CST);
}

// Returns 0, or what a thread left the job with.
static int share(const Job* job, const int64* words, void* thread_state) {
  const Sharing plan = sharing(*job);
  const int64 wanted = minimum(plan.threads, __atomic_load_n(&thread_limit, __ATOMIC_RELAXED));
  if (wanted < 2 || busy.swap(1)) {  // a second caller works alone: the cores are taken already
    return guarded(thread_state, [&] { perform(*job, words, {0, job->count}); });
  }
  const int64 threads = start_workers(wanted);
  open = {job, words, plan.chunk, open.serial + 1};
  for (int64 k = 0; k < threads; ++k) claimed[k].value = share_start(*job, k, threads);
  ticket.swap(open.serial << 16 | threads);
  for (int64 k = 1; k < threads; ++k) {
    if (workers[k].asleep.get() && workers[k].asleep.swap(0)) python.release(workers[k].bell);
  }
  const int own = guarded(thread_state, [&] {
    work(0, threads);
    ticket.swap(0);
    while (!soon([] { return inside.get() == 0; })) {}
  });
  if (own) stop_workers();
  const int others = crash.get() ? crash.swap(0) : 0;
  busy.swap(0);
  return own ? own : others;
}

// Runs the jobs one after another, up to a null pointer: a compiled graph's launches. It is called
// with the GIL. If a job does not finish, it returns with a Python exception set.
OK_EXPORT void run_all(const Job* const* jobs, const int64* words) {
  static int64 main_jobs;
  const bool is_main = python.this_thread() == python.main_thread;
  const int64 outer = main_job;  // a signal handler may launch a kernel in the middle of another
  if (is_main && !is_watched) {
    static Thread main_thread;
    is_watched = true;
    adopt(main_thread);
    python.start_thread(watch, &main_thread);
  }
  if (is_main) __atomic_store_n(&main_job, ++main_jobs, __ATOMIC_RELAXED);
  void* thread_state = python.release_gil();
  int reason = 0;
  for (; *jobs && !reason; ++jobs) reason = (*jobs)->count ? share(*jobs, words, thread_state) : 0;
  if (is_main) __atomic_store_n(&main_job, outer, __ATOMIC_RELAXED);
  python.take_gil(thread_state);
  if (reason > 0) python.set_error(python.kernel_fault, describe_crash(reason));
}

OK_EXPORT void run(const Job* job, const int64* words) {
  const Job* jobs[] = {job, nullptr};
  run_all(jobs, words);
}

OK_EXPORT void set_limit(int threads) {
  __atomic_store_n(&thread_limit, minimum(threads, max_threads), __ATOMIC_RELAXED);
}

// Also called after a fork: the child has this memory, but none of the other threads.
OK_EXPORT void reset(const Python* functions) {
  if (!python.start_thread) handle_signals();
  python = *functions, started = 1;
  busy.value = ticket.value = inside.value = crash.value = main_job = 0;
  is_watched = is_stopping = false;
}

}  // namespace ok
