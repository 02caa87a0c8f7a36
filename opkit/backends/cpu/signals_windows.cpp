// signals.h for Windows, which has no signals. A crash is an exception, which a handler can turn
// into a jump. A nudge suspends the thread, and makes it call a function when it resumes.
#if defined(_WIN32)

namespace ok {

// <windows.h>, written out since it takes longer to compile than all the rest.
#if defined(__x86_64__)
struct alignas(16) Context { uint64 home[6]; unsigned flags; char others[196]; uint64 rip; char rest[976]; };
#else
struct alignas(16) Context { char all[912]; };
#endif
struct Exception { const unsigned* code; Context* context; };
enum : unsigned {
  ACCESS_VIOLATION = 0xc0000005, IN_PAGE_ERROR = 0xc0000006, STACK_OVERFLOW = 0xc00000fd,
  INT_DIVIDE_BY_ZERO = 0xc0000094, INT_OVERFLOW = 0xc0000095,
  ILLEGAL_INSTRUCTION = 0xc000001d, PRIV_INSTRUCTION = 0xc0000096, BREAKPOINT = 0x80000003,
};
enum { CONTINUE_EXECUTION = -1, CONTINUE_SEARCH = 0 };
extern "C" {
void* AddVectoredExceptionHandler(unsigned is_first, int (*handler)(Exception*));
__attribute__((returns_twice)) void RtlCaptureContext(void* context);
[[noreturn]] void RtlRestoreContext(void* context, void* exception);
unsigned TlsAlloc();
void* TlsGetValue(unsigned key);
int TlsSetValue(unsigned key, void* value);
void* OpenThread(unsigned rights, int is_inherited, unsigned id);
int SuspendThread(void* thread), ResumeThread(void* thread);
int GetThreadContext(void* thread, Context* context), SetThreadContext(void* thread, Context*);
int SetThreadStackGuarantee(unsigned* bytes);
int SwitchToThread();
void Sleep(unsigned milliseconds);
int _resetstkoflw();
}

static unsigned exit_key, thread_key;

static void yield() { SwitchToThread(); }
static void sleep_milliseconds(int count) { Sleep(count); }
static Exit* current_exit() { return static_cast<Exit*>(TlsGetValue(exit_key)); }
static void set_exit(Exit* exit) { TlsSetValue(exit_key, exit); }

template <class Body> __attribute__((noinline)) static int guarded(void* thread_state, Body body) {
  Exit exit;
  exit.thread_state = thread_state, exit.reason = finished;
  RtlCaptureContext(exit.registers);
  if (exit.reason == finished) set_exit(&exit), body();
  set_exit(nullptr);
  if (exit.reason == bad_address) _resetstkoflw();  // an overflow uses the stack's guard page up
  return exit.reason;
}

static void leave(Exit* exit, Reason reason) {
  exit->reason = reason;
  RtlRestoreContext(exit->registers, nullptr);
}

static Reason reason_for(unsigned code) {
  switch (code) {
    case ACCESS_VIOLATION: case IN_PAGE_ERROR: case STACK_OVERFLOW: return bad_address;
    case INT_DIVIDE_BY_ZERO: case INT_OVERFLOW: return bad_division;
    case ILLEGAL_INSTRUCTION: case PRIV_INSTRUCTION: case BREAKPOINT: return trap;
    default: return finished;
  }
}

static int on_crash(Exception* exception) {
  const Reason reason = reason_for(*exception->code);
  Exit* exit = reason == finished ? nullptr : current_exit();
  if (!exit) return CONTINUE_SEARCH;
  exit->reason = reason;
  *exception->context = *reinterpret_cast<Context*>(exit->registers);
  return CONTINUE_EXECUTION;
}

static void handle_signals() {
  exit_key = TlsAlloc(), thread_key = TlsAlloc();
  AddVectoredExceptionHandler(true, on_crash);
}

struct Thread {
  void* handle;
  uint64 nudged_at;  // the instruction to go on with, or 0 once the thread has taken it
};

static void adopt(Thread& self) {
  constexpr unsigned suspend_and_context = 0x1a;
  self = {OpenThread(suspend_and_context, false, python.this_thread()), 0};
  TlsSetValue(thread_key, &self);
  unsigned spare_stack = 1 << 16;  // for `on_crash`, once the stack has overflowed
  SetThreadStackGuarantee(&spare_stack);
}

#if defined(__x86_64__)

extern "C" __attribute__((used)) uint64 opkit_nudged() {
  Thread* self = static_cast<Thread*>(TlsGetValue(thread_key));
  const uint64 instruction = __atomic_exchange_n(&self->nudged_at, 0, __ATOMIC_SEQ_CST);
  on_nudge();
  return instruction;
}

#if defined(__XSAVE__)  // the mask selects every vector register that a compiler uses
#define OK_VECTORS(verb) "mov $0x800ff, %eax\n xor %edx, %edx\n x" verb "64 32(%rsp)\n"
#else
#define OK_VECTORS(verb) "fx" verb "64 32(%rsp)\n"
#endif

// A nudged thread lands here from the middle of any loop. So every register that a call may change
// is saved, and the first 8 bytes of stack are kept for the address that `ret` goes back to.
extern "C" void opkit_detour();
__asm__(
    ".text\n opkit_detour:\n"
    "push %rax\n pushfq\n"
    ".irp r, rax, rcx, rdx, r8, r9, r10, r11, rbp\n push %\\r\n .endr\n"
    "mov %rsp, %rbp\n sub $2816, %rsp\n and $-64, %rsp\n sub $32, %rsp\n cld\n"
    ".irp k, 0, 1, 2, 3, 4, 5, 6, 7\n movq $0, 544+8*\\k(%rsp)\n .endr\n"  // xsave's header
    OK_VECTORS("save")
    "call opkit_nudged\n mov %rax, 72(%rbp)\n"
    OK_VECTORS("rstor")
    "mov %rbp, %rsp\n"
    ".irp r, rbp, r11, r10, r9, r8, rdx, rcx, rax\n pop %\\r\n .endr\n"
    "popfq\n ret");

static void nudge(Thread& other) {
  // Inside a system call or an exception, Windows may lose a change of context. Nudges are repeated.
  constexpr unsigned control = 0x100001, ask_if_inside = 0x40000000, is_inside = 0x18000000;
  if (SuspendThread(other.handle) == -1) return;
  Context context;
  context.flags = control | ask_if_inside;
  if (GetThreadContext(other.handle, &context) && !(context.flags & is_inside) && !other.nudged_at) {
    other.nudged_at = context.rip;
    context.flags = control, context.rip = reinterpret_cast<uint64>(opkit_detour);
    if (!SetThreadContext(other.handle, &context)) other.nudged_at = 0;
  }
  ResumeThread(other.handle);
}

#else

static void nudge(Thread&) {}  // Arm has no jump back that leaves every register as it was

#endif

}  // namespace ok

#endif
