// All that the runtime knows about processors and operating systems.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using size_t = __SIZE_TYPE__;

// The worker process has a C library loaded already, so no headers are needed and none is linked.
extern "C" {
void* calloc(size_t, size_t);
void* realloc(void*, size_t);
void free(void*);
int snprintf(char*, size_t, const char*, ...);
long clock();
}

#ifdef _WIN32
#define VISIBLE __declspec(dllexport)
constexpr double CLOCKS_PER_SECOND = 1e3;
#else
#define VISIBLE __attribute__((visibility("default")))
constexpr double CLOCKS_PER_SECOND = 1e6;
#endif
#define EXPORT extern "C" VISIBLE

// Every load and store passes through the checks, so their common path is kept in one piece.
#define INLINE inline __attribute__((always_inline))
#define HOT static INLINE
#define RARELY(condition) __builtin_expect(bool(condition), false)
#define APART static __attribute__((noinline))
#define COLD static __attribute__((noinline, cold))

inline double processor_seconds() { return clock() / CLOCKS_PER_SECOND; }

// Windows' C library checks a large frame against the lowest address of the thread's own stack, and
// touches every page on the way down from there. So on a fiber's stack that limit has to go.
struct OnFiber {
#if defined(_WIN32) && defined(__x86_64__)
  u64 limit;
  OnFiber() { asm volatile("movq %%gs:16, %0\n movq $0, %%gs:16" : "=r"(limit)); }
  ~OnFiber() { asm volatile("movq %0, %%gs:16" : : "r"(limit)); }
#endif
};

// Where a fiber goes on. The switch tells the compiler that every other register is lost, so the
// compiler saves what the calling convention needs, and one switch serves all systems.
struct Context {
  void *stack, *frame, *resume;
};

#if defined(__x86_64__)

inline Context starting(char* stack_top, void (*entry)()) {
  return {stack_top - 40, nullptr, (void*)entry};  // a return address, and Windows' spill area
}

inline void switch_context(Context* from, Context* to) {
  asm volatile(
      "leaq 1f(%%rip), %%rax\n"
      "movq %%rsp, (%0)\n movq %%rbp, 8(%0)\n movq %%rax, 16(%0)\n"
      "movq (%1), %%rsp\n movq 8(%1), %%rbp\n jmpq *16(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

#elif defined(__aarch64__)

inline Context starting(char* stack_top, void (*entry)()) {
  return {stack_top, nullptr, (void*)entry};
}

inline void switch_context(Context* from_context, Context* to_context) {
  register Context* from asm("x0") = from_context;
  register Context* to asm("x1") = to_context;
  asm volatile(
      "mov x2, sp\n adr x3, 1f\n stp x2, x29, [%0]\n str x3, [%0, 16]\n"
      "ldp x2, x29, [%1]\n ldr x3, [%1, 16]\n mov sp, x2\n br x3\n"
      "1:"
      : "+r"(from), "+r"(to)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
        "x16", "x17", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "lr",
#ifdef __linux__
        "x18",  // the other systems keep it for themselves
#endif
        "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13",
        "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26",
        "v27", "v28", "v29", "v30", "v31", "memory", "cc");
}

#else
#error "the simulator runs on x86-64 and 64-bit Arm"
#endif
