// Leaving a task early, because the user pressed Stop or because it crashed.
//
// A task holds no lock and owns no memory, so its thread can simply jump out of it from a signal
// handler. That costs the task's loops nothing, and it ends a loop that never would.
//
// This file has what all systems share. signals_posix.cpp and signals_windows.cpp have the rest.

namespace ok {

// What the pool needs of Python, as threads.py lists it. Its threads and locks need no GIL.
struct Python {
  unsigned long (*start_thread)(void (*)(void*), void*);
  unsigned long (*this_thread)();
  void* (*new_lock)();
  int (*acquire)(void* lock, int wait);
  void (*release)(void* lock);
  void* (*release_gil)();
  void (*take_gil)(void* thread_state);
  int (*check_signals)();  // runs Python's handlers, and is not 0 if one raised
  void (*set_error)(void* type, const char* message);
  void* kernel_fault;
  unsigned long main_thread;
};
static Python python;

// Where a thread jumps to. A worker's has no thread state.
struct Exit {
  void* thread_state;
  volatile int reason;
  alignas(16) char registers[1232];  // a jmp_buf, or Windows' CONTEXT
};
enum Reason { stopped = -1, finished, bad_address, bad_division, trap };

static bool is_stopping;  // whether workers should leave their task when they are nudged
static int64 main_job;    // a new number for each job of the main thread's, and 0 between jobs

// What each system provides, with `guarded`, which runs a body and returns why the thread left it.
struct Thread;
static void adopt(Thread& self);  // readies the calling thread for crashes and nudges
static void nudge(Thread& other);  // makes it call `on_nudge`, wherever it is
static void handle_signals();
static Exit* current_exit();  // null unless the thread is in a task
static void set_exit(Exit* exit);
[[noreturn]] static void leave(Exit* exit, Reason reason);
static void yield();
static void sleep_milliseconds(int count);

// Python's own handlers decide whether the main thread stops. If none raises, the task goes on.
static void on_nudge() {
  constexpr int64 deepest_stack = 1 << 28;  // bytes
  Exit* exit = current_exit();
  if (!exit) return;
  // NVRTC, for one, lifts the limit on the stack. Endless recursion would then fill all memory.
  const int64 depth = reinterpret_cast<char*>(exit) - reinterpret_cast<char*>(&exit);
  if (depth > deepest_stack) leave(exit, bad_address);
  set_exit(nullptr);
  bool leaves = __atomic_load_n(&is_stopping, __ATOMIC_SEQ_CST);
  if (exit->thread_state) {
    python.take_gil(exit->thread_state);
    leaves = python.check_signals() != 0;
    python.release_gil();
  }
  if (leaves) leave(exit, stopped);
  set_exit(exit);
}

// Python handles signals on its main thread alone, and only between bytecodes. So a watchdog
// nudges that thread whenever it finds it in the same job as a tenth of a second before.
static void watch(void* main_thread) {
  for (int64 before = 0;; sleep_milliseconds(100)) {
    const int64 job = __atomic_load_n(&main_job, __ATOMIC_RELAXED);
    if (job && job == before) nudge(*static_cast<Thread*>(main_thread));
    before = job;
  }
}

static const char* describe_crash(int reason) {
  if (reason == bad_division) {
    return "crash: the kernel divides an integer by zero, or overflows in dividing.";
  }
  if (reason == bad_address) return "crash: the kernel uses a bad address, or overflows its stack.";
  return "crash: the kernel traps, fails an assertion, or leaves a function with no `return`.";
}

}  // namespace ok
