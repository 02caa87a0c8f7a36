// The thread pool. Waking a sleeping thread takes longer than adding 65,536 floats, so a worker
// watches for the next job for about a millisecond before it sleeps. It keeps offering its core
// meanwhile, because the threads of NumPy's BLAS want the same cores.

namespace ok {

// Python's portable threads and locks, none of which needs the GIL. So no C library is linked.
struct System {
  unsigned long (*start_thread)(void (*)(void*), void*);
  void* (*new_lock)();
  int (*acquire)(void* lock, int wait);
  void (*release)(void* lock);
  int (*yield)();
};

// Alone on its cache line, or a write to a neighbour would take the line from those who watch it.
struct alignas(64) Shared {
  int64 value;
  int64 get() const { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
  int64 swap(int64 other) { return __atomic_exchange_n(&value, other, __ATOMIC_SEQ_CST); }
  int64 add(int64 amount) { return __atomic_fetch_add(&value, amount, __ATOMIC_SEQ_CST); }
};

constexpr int max_threads = 256;
constexpr int watch_rounds = 600;

static System os;
static int64 thread_limit = 1;
static int64 started = 1;  // thread 0 is whoever calls
static Shared busy;        // whether a job has the pool
static Shared ticket;      // which job is open, and for how many threads: serial << 16 | threads
static Shared inside;      // workers that may be touching the open job
static struct alignas(64) { const Job* job; const int64* words; int64 serial; } open;
static Shared claimed[max_threads];  // how far each thread's share of the items has been taken
static struct { Shared asleep; void* bell; } workers[max_threads];

static void perform(const Job& job, const int64* words, Range items) {
  job.task(reinterpret_cast<const int64*>(&job + 1), words, items);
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
    for (int64 begin; (begin = claimed[owner].add(job.chunk)) < end;) {
      perform(job, open.words, {begin, minimum(begin + job.chunk, end)});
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
  os.yield();
  return false;
}

static void serve(void* number) {
  const int64 self = reinterpret_cast<int64>(number);
  int64 served = 0, seen = 0;
  const auto is_wanted = [&] { return (seen = ticket.get()) != served && self < (seen & 0xffff); };
  for (int idle = 0;; ++idle) {
    if (soon(is_wanted)) {
      inside.add(1);
      if (ticket.get() == seen) work(self, seen & 0xffff);  // else it closed before we were counted
      inside.add(-1);
      served = seen, idle = 0;
    } else if (idle >= watch_rounds) {
      workers[self].asleep.swap(1);
      // Whoever else clears the flag rings the bell, and every ring must be heard.
      if (!is_wanted() || !workers[self].asleep.swap(0)) os.acquire(workers[self].bell, 1);
      idle = 0;
    }
  }
}

// How many threads there are to use, which is fewer than wanted if the system refuses one.
static int64 start_workers(int64 wanted) {
  for (; started < wanted; ++started) {
    auto& worker = workers[started];
    worker = {{0}, os.new_lock()};
    if (!worker.bell || !os.acquire(worker.bell, 0)) break;
    if (os.start_thread(serve, reinterpret_cast<void*>(started)) == -1ul) break;
  }
  return minimum(started, wanted);
}

OK_EXPORT void run(const Job* job, const int64* words) {
  if (job->count == 0) return;
  const int64 wanted = minimum(job->most_threads, __atomic_load_n(&thread_limit, __ATOMIC_RELAXED));
  // A second caller works alone: the cores are taken already.
  if (wanted < 2 || busy.swap(1)) return perform(*job, words, {0, job->count});
  const int64 threads = start_workers(wanted);
  open = {job, words, open.serial + 1};
  for (int64 k = 0; k < threads; ++k) claimed[k].value = share_start(*job, k, threads);
  ticket.swap(open.serial << 16 | threads);
  for (int64 k = 1; k < threads; ++k) {
    if (workers[k].asleep.get() && workers[k].asleep.swap(0)) os.release(workers[k].bell);
  }
  work(0, threads);
  ticket.swap(0);
  while (!soon([] { return inside.get() == 0; })) {}
  busy.swap(0);
}

OK_EXPORT void set_limit(int threads) {
  __atomic_store_n(&thread_limit, minimum(threads, max_threads), __ATOMIC_RELAXED);
}

// Also called after a fork: the child has this memory, but none of the workers.
OK_EXPORT void reset(const System* system) {
  os = *system, started = 1;
  busy.value = ticket.value = inside.value = 0;
}

}  // namespace ok
