// Linked into every library on Windows: the part of a C runtime that is not in ucrtbase.dll.

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

// The entry point. It runs the constructors of global variables, which the linker lists backwards.
extern void (*__CTOR_LIST__[])(void);
int opkit_start(void* library, unsigned reason, void* reserved) {
  enum { process_attach = 1 };
  int last = 0;
  while (__CTOR_LIST__[last + 1]) ++last;
  while (reason == process_attach && last) __CTOR_LIST__[last--]();
  return 1;
}

int atexit(void (*destructor)(void)) { return 0; }  // a library stays loaded until the process ends

// Windows would end the process. A trap becomes a KernelFault.
void abort(void) { __builtin_trap(); }
void _assert(const char* message, const char* file, unsigned line) { __builtin_trap(); }

// The loader copies the section .tls for each thread, for `thread_local` variables.
__attribute__((section(".tls"))) static char tls_start;
__attribute__((section(".tls$ZZZ"))) static char tls_end;
unsigned _tls_index;
const struct { void *start, *end, *index, *callbacks; unsigned unused[2]; } _tls_used = {
    &tls_start, &tls_end, &_tls_index};

#if defined(__x86_64__)
// A stack grows one page at a time, so a function with a frame of %rax bytes touches each in turn.
__asm__(
    ".text\n .globl ___chkstk_ms\n ___chkstk_ms:\n"
    "  push %rcx\n push %rax\n lea 24(%rsp), %rcx\n"
    "1: cmp $4096, %rax\n jb 2f\n sub $4096, %rcx\n test %al, (%rcx)\n sub $4096, %rax\n jmp 1b\n"
    "2: sub %rax, %rcx\n test %al, (%rcx)\n pop %rax\n pop %rcx\n ret");

float fabsf(float x) { return __builtin_fabsf(x); }
#endif
float hypotf(float x, float y) { return hypot(x, y); }
float ldexpf(float x, int power) { return ldexp(x, power); }
float frexpf(float x, int* power) { return frexp(x, power); }

#define WITH_ARGUMENTS(call)                  \
  va_list arguments;                          \
  va_start(arguments, format);                \
  const int count = call;                     \
  va_end(arguments);                          \
  return count

// These ask for what the C standard says, in place of Microsoft's older behaviour.
enum { standard = _CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR |
                  _CRT_INTERNAL_PRINTF_STANDARD_ROUNDING };
int printf(const char* format, ...) {
  WITH_ARGUMENTS(__stdio_common_vfprintf(standard, stdout, format, NULL, arguments));
}
int fprintf(FILE* file, const char* format, ...) {
  WITH_ARGUMENTS(__stdio_common_vfprintf(standard, file, format, NULL, arguments));
}
int snprintf(char* text, size_t room, const char* format, ...) {
  WITH_ARGUMENTS(__stdio_common_vsprintf(standard, text, room, format, NULL, arguments));
}
