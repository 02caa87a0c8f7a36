// A range of integers. It is in C++ so that a compiled graph need not return to Python for it.

void arange(ok::Range items, ok::int64* out, ok::int64 start, ok::int64 step) {
  for (ok::int64 i = items.begin; i < items.end; ++i) out[i] = start + ok::uint64(i) * step;
}
