// Short runs of bytes. Those of 4 and 8 are by far the commonest, and worth having inline.
#pragma once
#include "platform.h"

HOT void move(void* to, const void* from, i64 size) {
  if (size == 4) __builtin_memmove(to, from, 4);
  else if (size == 8) __builtin_memmove(to, from, 8);
  else __builtin_memmove(to, from, size);
}

HOT void set(u8* bytes, u8 value, i64 size) {
  if (size == 4) __builtin_memset(bytes, value, 4);
  else if (size == 8) __builtin_memset(bytes, value, 8);
  else __builtin_memset(bytes, value, size);
}

COLD i64 count_of(const u8* bytes, u8 value, i64 size) {
  i64 count = 0;
  for (i64 i = 0; i < size; i++) count += bytes[i] == value;
  return count;
}

HOT bool are_all(const u8* bytes, u8 value, i64 size) {
  u32 four;
  if (size == 4) return move(&four, bytes, 4), four == value * 0x01010101u;
  i64 done = 0;
  for (; done + 4 <= size; done += 4)
    if (__builtin_memcpy(&four, bytes + done, 4), four != value * 0x01010101u) return false;
  for (; done < size; done++)
    if (bytes[done] != value) return false;
  return true;
}
