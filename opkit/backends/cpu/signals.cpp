// Leaving a task early, because the user pressed Stop or because it crashed.
//
// A task holds no lock and owns no memory, so its thread can simply jump out of it from a signal
// handler. That costs the task's loops nothing, and it ends a loop that never would.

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
  alignas(16) char jump_buffer[512];
};
constexpr int stopped = -1;  // a thread leaves with this, or with the signal of its crash

static bool is_stopping;  // whether workers should leave their task when they are nudged
static int64 main_job;    // a new number for each job of the main thread's, and 0 between jobs

#if defined(_WIN32)  // It has no signals, so there a task always runs to its end.

extern "C" int SwitchToThread();
static void yield() { SwitchToThread(); }
template <class Body> static int guarded(void*, Body body) { return body(), 0; }
static void nudge(unsigned long) {}
static void handle_signals() {}
static void watch_main_thread() {}
struct SignalStack { void use() {} };
static const char* describe_crash(int) { return ""; }

#else

// <signal.h>, <setjmp.h> and <pthread.h>, written out since a laptop may have no C headers.
using Handler = void (*)(int signal, void* info, void* context);
#if defined(__APPLE__)
enum { SIGBUS = 10, SIGURG = 16 };
enum { SA_ONSTACK = 1, SA_RESTART = 2, SA_NODEFER = 0x10, SA_SIGINFO = 0x40 };
struct Action { Handler handler; unsigned mask; int flags; };
struct Stack { void* base; unsigned long size; int flags; };
using Key = unsigned long;
#else
enum { SIGBUS = 7, SIGURG = 23 };
enum { SA_ONSTACK = 1 << 27, SA_RESTART = 1 << 28, SA_NODEFER = 1 << 30, SA_SIGINFO = 4 };
struct Action { Handler handler; uint64 mask[16]; int flags; void* restorer; };
struct Stack { void* base; int flags; unsigned long size; };
using Key = unsigned;
#endif
enum { SIGILL = 4, SIGTRAP = 5, SIGABRT = 6, SIGFPE = 8, SIGSEGV = 11 };
extern "C" {
int sigaction(int signal, const Action* action, Action* previous);
int sigaltstack(const Stack* stack, Stack* previous);
int raise(int signal);
__attribute__((returns_twice)) int _setjmp(void* buffer);
[[noreturn]] void _longjmp(void* buffer, int value);
int pthread_key_create(Key* key, void (*destructor)(void*));
void* pthread_getspecific(Key key);
int pthread_setspecific(Key key, const void* value);
int pthread_kill(unsigned long thread, int signal);
int sched_yield();
int usleep(unsigned microseconds);
}

static Key exit_key;  // each thread's Exit, while it is in a task
static Action previous_actions[32];
constexpr int64 deepest_stack = 1 << 28;  // bytes

static void yield() { sched_yield(); }
static Exit* current_exit() { return static_cast<Exit*>(pthread_getspecific(exit_key)); }

// Runs `body`. Returns 0, or what the thread left it with.
template <class Body> __attribute__((noinline)) static int guarded(void* thread_state, Body body) {
  Exit exit;
  exit.thread_state = thread_state;
  const int reason = _setjmp(exit.jump_buffer);
  if (reason == 0) pthread_setspecific(exit_key, &exit), body();
  pthread_setspecific(exit_key, nullptr);
  return reason;
}

// SIGURG is ignored by default and hardly used, which is why Go preempts its threads with it too.
static void nudge(unsigned long thread) { pthread_kill(thread, SIGURG); }

// Python's own handlers decide whether the main thread stops. If none raises, the task goes on.
static void on_nudge(int, void*, void*) {
  Exit* exit = current_exit();
  if (!exit) return;
  // NVRTC, for one, lifts the limit on the stack. Endless recursion would then fill all memory.
  const int64 depth = reinterpret_cast<char*>(exit) - reinterpret_cast<char*>(&exit);
  if (depth > deepest_stack) _longjmp(exit->jump_buffer, SIGSEGV);
  pthread_setspecific(exit_key, nullptr);
  bool leaves = __atomic_load_n(&is_stopping, __ATOMIC_SEQ_CST);
  if (exit->thread_state) {
    python.take_gil(exit->thread_state);
    leaves = python.check_signals() != 0;
    python.release_gil();
  }
  if (leaves) _longjmp(exit->jump_buffer, stopped);
  pthread_setspecific(exit_key, exit);
}

static void on_crash(int signal, void* info, void* context) {
  if (Exit* exit = current_exit()) _longjmp(exit->jump_buffer, signal);
  const Action& previous = previous_actions[signal];  // no task crashed, so pass it on
  const bool is_function = reinterpret_cast<uint64>(previous.handler) > 1;
  if (is_function) return previous.handler(signal, info, context);
  sigaction(signal, &previous, nullptr);
  raise(signal);
}

static const char* describe_crash(int signal) {
  if (signal == SIGFPE)
    return "crash: the kernel divides an integer by zero, or overflows in dividing.";
  if (signal == SIGSEGV || signal == SIGBUS) {
    return "crash: the kernel uses a bad address, or overflows its stack.";
  }
  return "crash: the kernel traps, fails an assertion, or leaves a function with no `return`.";
}

// A handler cannot run on a stack that has overflowed, so each thread has a spare one.
struct SignalStack {
  char bytes[1 << 16];
  void use() {
    Stack stack = {};
    if (sigaltstack(nullptr, &stack) == 0 && stack.size) return;
    stack = {}, stack.base = bytes, stack.size = sizeof bytes;
    sigaltstack(&stack, nullptr);
  }
};

static void handle(int signal, Handler handler, int flags) {
  Action action = {};
  action.handler = handler, action.flags = flags | SA_SIGINFO | SA_NODEFER;  // it may never return
  sigaction(signal, &action, previous_actions + signal);
}

static void handle_signals() {
  constexpr int crashes[] = {SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV};
  pthread_key_create(&exit_key, nullptr);
  for (const int signal : crashes) handle(signal, on_crash, SA_ONSTACK);
  handle(SIGURG, on_nudge, SA_RESTART);
}

// Python handles signals on its main thread alone, and only between bytecodes. So a watchdog
// nudges that thread whenever it finds it in the same job as a tenth of a second before.
static void watch_main_thread() {
  static SignalStack stack;
  stack.use();
  const auto watch = [](void*) {
    for (int64 before = 0;; usleep(100'000)) {
      const int64 job = __atomic_load_n(&main_job, __ATOMIC_RELAXED);
      if (job && job == before) nudge(python.main_thread);
      before = job;
    }
  };
  python.start_thread(watch, nullptr);
}

#endif

}  // namespace ok
