// signals.h for Linux and macOS.
#if !defined(_WIN32)

namespace ok {

// <signal.h>, <setjmp.h> and <pthread.h>, written out since a laptop may have no C headers.
using Handler = void (*)(int signal, void* info, void* context);
#if defined(__APPLE__)
enum { SIGBUS = 10, SIGURG = 16 };
enum { SA_ONSTACK = 1, SA_RESTART = 2, SA_NODEFER = 0x10, SA_SIGINFO = 0x40 };
struct Action { Handler handler; unsigned mask; int flags; };
struct Stack { void* base; unsigned long size; int flags; };
using Key = unsigned long;
// Only this slower pair tells macOS that the thread has left its spare stack.
#define OK_SETJMP setjmp
#define OK_LONGJMP longjmp
#else
enum { SIGBUS = 7, SIGURG = 23 };
enum { SA_ONSTACK = 1 << 27, SA_RESTART = 1 << 28, SA_NODEFER = 1 << 30, SA_SIGINFO = 4 };
struct Action { Handler handler; uint64 mask[16]; int flags; void* restorer; };
struct Stack { void* base; int flags; unsigned long size; };
using Key = unsigned;
#define OK_SETJMP _setjmp
#define OK_LONGJMP _longjmp
#endif
enum { SIGILL = 4, SIGTRAP = 5, SIGABRT = 6, SIGFPE = 8, SIGSEGV = 11 };
extern "C" {
int sigaction(int signal, const Action* action, Action* previous);
int sigaltstack(const Stack* stack, Stack* previous);
int raise(int signal);
__attribute__((returns_twice)) int OK_SETJMP(void* buffer);
[[noreturn]] void OK_LONGJMP(void* buffer, int value);
int pthread_key_create(Key* key, void (*destructor)(void*));
void* pthread_getspecific(Key key);
int pthread_setspecific(Key key, const void* value);
int pthread_kill(unsigned long thread, int signal);
int sched_yield();
int usleep(unsigned microseconds);
}

static Key exit_key;
static Action previous_actions[32];

static void yield() { sched_yield(); }
static void sleep_milliseconds(int count) { usleep(1000 * count); }
static Exit* current_exit() { return static_cast<Exit*>(pthread_getspecific(exit_key)); }
static void set_exit(Exit* exit) { pthread_setspecific(exit_key, exit); }

template <class Body> __attribute__((noinline)) static int guarded(void* thread_state, Body body) {
  Exit exit;
  exit.thread_state = thread_state, exit.reason = finished;
  if (OK_SETJMP(exit.registers) == 0) set_exit(&exit), body();
  set_exit(nullptr);
  return exit.reason;
}

static void leave(Exit* exit, Reason reason) {
  exit->reason = reason;
  OK_LONGJMP(exit->registers, 1);
}

struct Thread {
  unsigned long id;
  char spare_stack[1 << 16];  // a handler cannot run on a stack that has overflowed
};

static void adopt(Thread& self) {
  self.id = python.this_thread();
  Stack stack = {};
  if (sigaltstack(nullptr, &stack) == 0 && stack.size) return;
  stack = {}, stack.base = self.spare_stack, stack.size = sizeof self.spare_stack;
  sigaltstack(&stack, nullptr);
}

// SIGURG is ignored by default and hardly used, which is why Go preempts its threads with it too.
static void nudge(Thread& other) { pthread_kill(other.id, SIGURG); }

static void on_crash(int signal, void* info, void* context) {
  if (Exit* exit = current_exit()) {
    const bool is_address = signal == SIGSEGV || signal == SIGBUS;
    leave(exit, is_address ? bad_address : signal == SIGFPE ? bad_division : trap);
  }
  const Action& previous = previous_actions[signal];  // no task crashed, so pass it on
  const bool is_function = reinterpret_cast<uint64>(previous.handler) > 1;
  if (is_function) return previous.handler(signal, info, context);
  sigaction(signal, &previous, nullptr);
  raise(signal);
}

static void handle(int signal, Handler handler, int flags) {
  Action action = {};
  action.handler = handler, action.flags = flags | SA_SIGINFO | SA_NODEFER;  // it may never return
  sigaction(signal, &action, previous_actions + signal);
}

static void handle_signals() {
  constexpr int crashes[] = {SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV};
  pthread_key_create(&exit_key, nullptr);
  for (const int signal : crashes) handle(signal, on_crash, SA_ONSTACK);
  handle(SIGURG, [](int, void*, void*) { on_nudge(); }, SA_RESTART);
}

}  // namespace ok

#endif
