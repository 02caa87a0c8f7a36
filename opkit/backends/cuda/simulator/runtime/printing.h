// printf. The compiler packs the arguments into a struct, each at its own alignment.
#pragma once
#include "memory.h"

constexpr i64 PRINT_ROOM = 1 << 20;  // CUDA's buffer is as large
static char printed[PRINT_ROOM];

template <class T> static void print(const char* format, T value) {
  i64 room = PRINT_ROOM - launch->printed_size;
  i64 wanted = snprintf(printed + launch->printed_size, room, format, value);
  launch->printed_size += larger(0ll, smaller(wanted, room - 1));
}

static char character(int site, u64 address) { return *opkit_read(site, address, 1, 1, 0, 0); }

template <class T> static T next_argument(int site, u64& arguments) {
  arguments = (arguments + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
  return *(T*)opkit_read(site, arguments - sizeof(T), sizeof(T), 1, 0, 0);
}

static bool is_one_of(char letter, const char* letters) {
  while (*letters && *letters != letter) letters++;
  return *letters;
}

using Viewer = u64 (*)(u64);  // `opkit.view` in translate.py, or null

// Prints the conversion that begins at `format`, and returns where it ends.
static u64 convert(int site, u64 format, u64& arguments, Viewer view) {
  char spec[64] = "%", letter;
  int length = 1, longs = 0;
  while (is_one_of(letter = character(site, ++format), "0123456789.+-# *hlzjt") && length < 40) {
    if (letter == '*')
      length += snprintf(spec + length, 12, "%d", next_argument<int>(site, arguments));
    else if (is_one_of(letter, "lzjt")) longs += letter == 'l' ? 1 : 2;
    else spec[length++] = letter;
  }
  bool is_wide = longs > 1 || (longs && sizeof(long) == 8);  // `long` has 32 bits on Windows
  bool is_integer = is_one_of(letter, "diuxXoc");
  if (is_integer && is_wide) spec[length++] = 'l', spec[length++] = 'l';
  spec[length] = letter;
  if (is_integer && is_wide) print(spec, next_argument<i64>(site, arguments));
  else if (is_integer) print(spec, next_argument<int>(site, arguments));
  else if (is_one_of(letter, "fFeEgGaA")) print(spec, next_argument<double>(site, arguments));
  else if (letter == 'p') print("0x%llx", next_argument<u64>(site, arguments));
  else if (letter == 's') {
    char text[1024] = {};
    u64 address = next_argument<u64>(site, arguments);
    if (view) address = view(address);
    for (u64 i = 0; address && i + 1 < sizeof text && (text[i] = character(site, address + i));)
      i++;
    print(spec, address ? text : "(null)");
  } else print("%s", letter == '%' ? "%" : spec);
  return letter ? format : format - 1;
}

EXPORT int opkit_printf(int site, u64 format, u64 arguments, Viewer view) {
  int conversions = 0;
  for (; char letter = character(site, format); format++) {
    if (letter == '%') format = convert(site, format, arguments, view), conversions++;
    else print("%c", letter);
  }
  return conversions;
}
