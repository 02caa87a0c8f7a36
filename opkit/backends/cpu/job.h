// What the thread pool runs: a task over `count` items, none of which depends on another.

#if defined(_WIN32)
#define OK_EXPORT extern "C" __declspec(dllexport)
#else
#define OK_EXPORT extern "C"
#endif

// Put before a loop whose iterations never depend on one another, whatever its pointers are.
#if defined(__clang__)
#define OK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) interleave_count(4)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define OK_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace ok {

struct Range { int64 begin, end; };

// `fields` are the launch's parameters, which Python worked out once from the descriptors. `words`
// is what changes from call to call: for each slot of the schedule, an address or a number.
using Task = void (*)(const int64* fields, const int64* words, Range items);

// Filled by threads.py. The fields follow it in memory.
struct Job {
  Task task;
  int64 count;
  int64 work;  // in bytes that a copy would move in the same time
};

}  // namespace ok
