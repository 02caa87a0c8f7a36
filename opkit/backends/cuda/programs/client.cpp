// Linked into every program: its end of the conversation with process.py.
//
// The program sends a call and then obeys commands, such as "send me these bytes", until the last
// one gives it the result. Only the C library is used, since not every program needs C++'s.
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <io.h>
#include <windows.h>
#else
#include <fcntl.h>
#endif

#include "include/cuda_runtime.h"

using Word = unsigned long long;
// As in process.py.
enum Command : Word { RETURN, READ, WRITE, PRINT, ALLOCATE, RELEASE, MEASURE, WATCH };

// host_checks.py has the program keep these up to date, and look at them.
extern "C" {
__thread const char* opkit_site = "";        // "file:line" of what the program is doing
Word opkit_suspect_low, opkit_suspect_span;  // the addresses among which `freed` and `watched` lie
}

namespace {

int commands = -1, calls = -1;  // the two pipes

void send(const void* data, Word size) {
  for (const char* at = (const char*)data; size;) {
    long done = write(calls, at, size);
    if (done > 0) at += done, size -= done;
    else if (errno != EINTR) _Exit(1);
  }
}

void receive(void* data, Word size) {
  for (char* at = (char*)data; size;) {
    long done = read(commands, at, size);
    if (done > 0) at += done, size -= done;
    else if (done == 0 || errno != EINTR) _Exit(1);
  }
}

// A message is text and then data. Without text it is an answer to a command.
void send_message(const char* name, const void* data, Word size) {
  const char* site = *name ? opkit_site : "";
  Word sizes[] = {strlen(name), strlen(site), size};
  send(sizes, sizeof sizes);
  send(name, sizes[0]);
  send(site, sizes[1]);
  send(data, size);
}

struct Lock {
  static inline bool is_held;
  static inline thread_local int depth;  // a crash may interrupt a call
  Lock() {
    while (!depth && __atomic_test_and_set(&is_held, __ATOMIC_ACQUIRE)) usleep(100);
    depth++;
  }
  ~Lock() {
    if (!--depth) __atomic_clear(&is_held, __ATOMIC_RELEASE);
  }
};

// Pinned and managed memory. What is freed is kept for a while, so that its use can be noticed.
struct Block {
  Word start, size;
};
Block freed[16];
constexpr Word ALIGNMENT = 4096, MOST_KEPT = 1 << 28;

// What the device may still be using, since the host has not waited for it. See streams.py.
struct Watched {
  Word start, size, is_written;
};
Watched watched[64];
Word watched_count;

void bound_suspects() {
  Word low = ~0ull, high = 0;
  auto include = [&](Word start, Word size) {
    if (start && start < low) low = start;
    if (start + size > high) high = start + size;
  };
  for (Block each : freed) include(each.start, each.size);
  for (Word i = 0; i < watched_count; i++) include(watched[i].start, watched[i].size);
  opkit_suspect_low = low, opkit_suspect_span = high ? high - low : 0;
}

Word allocate(Word size) {
  void* whole = calloc(size + 3 * ALIGNMENT, 1);
  if (!whole) return 0;
  void** start = (void**)((Word(whole) + 2 * ALIGNMENT) / ALIGNMENT * ALIGNMENT);
  start[-1] = whole;
  return Word(start);
}

void release(Block block) {
  Word kept = 0;
  for (Block& each : freed) {  // each moves one place on, and the oldest drop out
    Block older = each;
    each = block;
    block = older;
    if (each.start && kept && kept + each.size > MOST_KEPT)
      free(((void**)each.start)[-1]), each = {};
    kept += each.size;
  }
  if (block.start) free(((void**)block.start)[-1]);
  bound_suspects();
}

// The sizes of recent blocks from malloc and new. One may push another out of its place.
Block recent[1 << 12];
Block& place_of(Word start) { return recent[start * 0x9e3779b97f4a7c15ull >> 52]; }

// Whether this is the first time at the program's line, since a loop may come here very often.
bool is_news(Word subject) {
  static thread_local struct { const char* site; Word subject; } known[64];
  for (auto& each : known) {
    if (!each.site) return each = {opkit_site, subject}, true;
    if (each.site == opkit_site && each.subject == subject) return false;
  }
  return false;
}

// By way of a buffer, so that a bad address is a crash of the program, with its line.
void transfer(Command command, char* at, Word size) {
  static char buffer[1 << 16];
  for (Word part; size; size -= part, at += part) {
    part = size < sizeof buffer ? size : sizeof buffer;
    if (command == READ) memcpy(buffer, at, part), send_message("", buffer, part);
    else receive(buffer, part);
    if (command == WRITE) memcpy(at, buffer, part);
    if (command == PRINT) fwrite(buffer, 1, part, stdout), fflush(stdout);
  }
}

void on_crash(int number) {
  signal(number, SIG_DFL);
  Lock lock;
  Word word = number;
  send_message("crash", &word, sizeof word);
  fflush(stdout);
  _Exit(128 + number);
}

#ifdef _WIN32
// The C library makes a signal of a crash only on the main thread.
LPTOP_LEVEL_EXCEPTION_FILTER earlier_filter;
LONG WINAPI on_exception(EXCEPTION_POINTERS* exception) {
  DWORD code = exception->ExceptionRecord->ExceptionCode;
  if (code == EXCEPTION_ACCESS_VIOLATION) on_crash(SIGSEGV);
  if (code == EXCEPTION_INT_DIVIDE_BY_ZERO) on_crash(SIGFPE);
  if (code == EXCEPTION_ILLEGAL_INSTRUCTION) on_crash(SIGILL);
  return earlier_filter ? earlier_filter(exception) : EXCEPTION_CONTINUE_SEARCH;
}

// A full stack has no room for on_crash. That never returns, so it may start at the stack's base.
LONG WINAPI on_full_stack(EXCEPTION_POINTERS* exception) {
  if (exception->ExceptionRecord->ExceptionCode != EXCEPTION_STACK_OVERFLOW)
    return EXCEPTION_CONTINUE_SEARCH;
  CONTEXT& state = *exception->ContextRecord;
  Word stack = Word(((NT_TIB*)NtCurrentTeb())->StackBase) - 4096;
#ifdef __x86_64__
  state.Rsp = stack - 8, state.Rip = Word(on_crash), state.Rcx = SIGSEGV;
#else
  state.Sp = stack, state.Pc = Word(on_crash), state.X0 = SIGSEGV;
#endif
  return EXCEPTION_CONTINUE_EXECUTION;
}

void catch_crashes() {
  AddVectoredExceptionHandler(1, on_full_stack);
  earlier_filter = SetUnhandledExceptionFilter(on_exception);
  signal(SIGABRT, on_crash);
}
#else
void catch_crashes() {
  static char spare_stack[1 << 18];  // a handler cannot run on a stack that has overflowed
  stack_t stack = {};
  stack.ss_sp = spare_stack, stack.ss_size = sizeof spare_stack;
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_handler = on_crash, action.sa_flags = SA_ONSTACK;
  int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
  for (int number : signals) sigaction(number, &action, nullptr);
}
#endif

void on_exit_of_program() { opkit_detail::call("exit"); }

int open_pipe(const char* variable) {
  const char* number = getenv(variable);
  if (!number) fputs("This program runs only under `opkit cuda`.\n", stderr), _Exit(1);
#ifdef _WIN32
  return _open_osfhandle(atoll(number), 0);
#else
  fcntl(atoi(number), F_SETFD, FD_CLOEXEC);
  return atoi(number);
#endif
}

// Before any constructor of the program's, so that its destructors have run before "exit".
__attribute__((constructor(101))) void connect() {
  if (calls >= 0) return;
  commands = open_pipe("OPKIT_COMMANDS"), calls = open_pipe("OPKIT_CALLS");
  catch_crashes();
  atexit(on_exit_of_program);
}

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration configurations[16];  // a launch's arguments may launch too
thread_local int configuration_count;

}  // namespace

extern "C" {

int opkit_call(const char* name, const Word* arguments, int count) {
  Lock lock;
  connect();
  fflush(stdout);  // so that what opkit says comes in its place
  send_message(name, arguments, count * sizeof(Word));
  for (;;) {
    struct { Command command; Word address, size; } next;
    receive(&next, sizeof next);
    Word answer;
    switch (next.command) {
      case RETURN: return next.size;
      case RELEASE:
        release({next.address, next.size});
        send_message("", freed, sizeof freed);
        continue;
      case WATCH:
        receive(watched, next.size);
        watched_count = next.size / sizeof(Watched);
        bound_suspects();
        continue;
      case ALLOCATE: answer = allocate(next.size); break;
      case MEASURE:
        answer = place_of(next.address).start == next.address ? place_of(next.address).size : 0;
        break;
      default: transfer(next.command, (char*)next.address, next.size); continue;
    }
    send_message("", &answer, sizeof answer);
  }
}

// The program is about to touch an address that may be the device's, freed, or still in use.
void opkit_suspect(Word address, Word size, int writes, int is_signal) {
  bool is_bad = address >> 48;
  for (Block block : freed) is_bad |= address - block.start < block.size;
  if (is_bad) opkit_detail::call("host_access", address);
  for (Word i = 0; i < watched_count; i++) {
    const Watched& each = watched[i];
    bool meets = address < each.start + each.size && each.start < address + size;
    if (meets && (writes || each.is_written)) {
      opkit_detail::call("unwaited", address, size, writes, is_signal);
      return;
    }
  }
}

// The program loads what an unwritten word of the device's looks like.
void opkit_unwritten(Word address) {
  if (is_news(0)) opkit_detail::call("unwritten", address);
}

// The program touches its stand-in for one of the device's variables.
void opkit_stand_in(Word start) {
  if (is_news(start)) opkit_detail::call("stand_in", start);
}

void opkit_allocated(Word start, Word size) {
  Lock lock;
  place_of(start) = {start, size};
}
void opkit_freed(Word start) {
  bool may_be_cudas = start >> 48 || (start && start % ALIGNMENT == 0);
  if (may_be_cudas) opkit_detail::call("host_free", start);
  if (place_of(start).start == start) place_of(start).start = 0;
}

// The rest is what Clang's code calls: at the start for each .cu file, and for each <<<>>>.

struct FatBinary {
  int magic, version;
  const char* data;  // in place of machine code, build.py puts the file's key here
};
const char* __cudaRegisterFatBinary(FatBinary* binary) { return binary->data; }
void __cudaRegisterFatBinaryEnd(const char*) {}
void __cudaUnregisterFatBinary(const char*) {}
void __cudaRegisterFunction(const char* key, void* stub, const char* name) {
  opkit_detail::call("register", key, stub, name, strlen(name));
}
void __cudaRegisterVar(const char* key, void* stand_in, const char* name) {
  opkit_detail::call("register", key, stand_in, name, strlen(name));
}
void opkit_register_const(const char* key, void* stand_in, const char* name) {
  __cudaRegisterVar(key, stand_in, name);
  opkit_detail::call("const", stand_in);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations[configuration_count++ % 16] = {grid, block, shared, stream};
  return 0;
}
unsigned __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  const Configuration& last = configurations[--configuration_count % 16];
  *grid = last.grid, *block = last.block, *shared = last.shared_bytes, *stream = last.stream;
  return 0;
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  OPKIT_CALL(kernel, &grid, &block, arguments, shared_bytes, stream);
}
}
