// Tensor cores, for wmma and for PTX's ldmatrix and mma. A matrix is spread over the registers of a
// warp. In each operation the lanes meet, put their parts together, meet again and take theirs.
#pragma once
#include "memory.h"
#include "narrow.h"
#include "registers.h"

static void converge(int site, bool orders_memory);  // in collectives.h

enum Role { MATRIX_A, MATRIX_B, ACCUMULATOR };               // as in include/mma.h
enum Number { F16, BF16, TF32, F32, F64, S8, U8, S32 };      // as in include/mma.h and ptx.py
constexpr int NUMBER_BYTES[] = {2, 2, 4, 4, 8, 1, 1, 4};
constexpr int MOST_ELEMENTS = 512, MOST_MATRIX_BYTES = 1024, ROW_PIECE = 16;

// A is m by k and the accumulator m by n. B is taken as n by k, so that it is laid out as A is.
struct Matrix {
  int role, number, rows, columns;

  int size() const { return NUMBER_BYTES[number]; }
  int in_lane() const { return rows * columns / WARP; }

  // Which element, counted along the rows, a lane holds in place i. This is the layout that the PTX
  // manual gives for mma: blocks of 8 rows, where 4 lanes share a row and hold a run of it each.
  int element(int lane, int i) const {
    int run = role == ACCUMULATOR ? 2 : larger(4 / size(), 1), block = i / run;
    int across = columns / (4 * run), down = rows / 8;
    int row = role == MATRIX_B ? block / across : block % down;
    int column = role == MATRIX_B ? block % across : block / down;
    return (8 * row + lane / 4) * columns + (4 * column + lane % 4) * run + i % run;
  }
};

// Where the lanes of a warp put a matrix together.
struct Workbench {
  u64 addresses[WARP], strides[WARP];
  char bytes[MOST_MATRIX_BYTES];
  double a[MOST_ELEMENTS], b[MOST_ELEMENTS];
};
static Workbench workbenches[MOST_THREADS / WARP];

static Workbench& workbench() { return workbenches[me->id / WARP]; }

// A matrix in memory: lines of `length` elements, which begin `stride` elements apart.
struct Stored {
  Matrix matrix;
  u64 address, stride;
  bool is_by_rows;

  int length() const { return is_by_rows ? matrix.columns : matrix.rows; }
  int line_bytes() const { return length() * matrix.size(); }

  // Where the running lane's element i is on the workbench, which has the lines end to end.
  char* on_bench(int i) const {
    int at = matrix.element(me->id % WARP, i % matrix.in_lane());
    if (!is_by_rows) at = at % matrix.columns * matrix.rows + at / matrix.columns;
    return workbench().bytes + at * matrix.size();
  }

  // The running lane's share of the accesses. Eight lanes take eight lines, as in ldmatrix.
  template <class Move> void each_piece(Move move_piece) const {
    int piece = smaller(line_bytes(), ROW_PIECE), in_line = line_bytes() / piece;
    int lines = matrix.rows * matrix.columns / length(), together = smaller(lines, 8);
    for (int i = me->id % WARP; i < lines * in_line; i += WARP) {
      int line = i / (together * in_line) * together + i % together;
      int offset = i / together % in_line * piece;
      move_piece(address + line * stride * matrix.size() + offset,
                 workbench().bytes + line * line_bytes() + offset, piece);
    }
  }
};

// CUDA's rules for the address and the leading dimension. A matrix with shorter lines than they
// ask for could not be tiled, so it is held to the length of a line.
static void meet_at(int site, Access access, const Stored& stored) {
  Workbench& bench = workbench();
  bench.addresses[me->id % WARP] = stored.address;
  bench.strides[me->id % WARP] = stored.stride;
  converge(site, true);
  for (int lane = 1; me->id % WARP == 0 && lane < WARP; lane++)
    if (bench.addresses[lane] != stored.address || bench.strides[lane] != stored.stride)
      report({"other matrix", party(site), {site, block, me->id + lane}});
  int size = stored.matrix.size(), multiple = smaller(stored.line_bytes(), 16) / size;
  bool is_broadcast = stored.stride == 0 && access == READ;
  i64 stride = stored.stride;
  if (stride % multiple) report({"odd stride", party(site), {}, 0, 0, stride, multiple});
  if (stride < stored.length() && !is_broadcast)
    report({"short stride", party(site), {}, 0, 0, stride, stored.length()});
  if (is_private(stored.address)) return;  // the access itself will say what is wrong
  Place place = locate(site, access, stored.address, 1, 1);
  i64 offset = place.at - launch->regions[place.region].origin;
  if (int align = smaller(stored.line_bytes(), 32); offset % align)
    report({"matrix misaligned", party(site, access), {}, place.region, offset, size, align});
}

// A fragment of halves has room for `count` elements, which is more than its share: they repeat.
EXPORT void opkit_load_matrix(int site, u64 fragment, int count, u64 address, u32 stride, int role,
                              int number, int rows, int columns, int is_by_rows) {
  Stored stored = {{role, number, rows, columns}, address, stride, is_by_rows != 0};
  meet_at(site, READ, stored);
  stored.each_piece([&](u64 from, char* to, int size) {
    move(to, opkit_read(site, from, size, size, 0, 0), size);
  });
  converge(site, true);
  char own[MOST_MATRIX_BYTES / WARP];
  int size = stored.matrix.size();
  for (int i = 0; i < count; i++) move(own + i * size, stored.on_bench(i), size);
  opkit_write(site, fragment, own, nullptr, count * size, 1, 0);
}

EXPORT void opkit_store_matrix(int site, u64 fragment, u64 address, u32 stride, int number,
                               int rows, int columns, int is_by_rows) {
  Stored stored = {{ACCUMULATOR, number, rows, columns}, address, stride, is_by_rows != 0};
  meet_at(site, WRITE, stored);
  int size = stored.matrix.size(), count = stored.matrix.in_lane();
  const char* own = opkit_read(site, fragment, count * size, 1, 0, 0);
  for (int i = 0; i < count; i++) move(stored.on_bench(i), own + i * size, size);
  converge(site, false);
  stored.each_piece(
      [&](u64 to, char* from, int size) { opkit_write(site, to, from, nullptr, size, size, 0); });
  converge(site, true);
}

// Loads `count` matrices of 8 by 8 halves. Each of the first lanes gives the address of one row.
EXPORT void opkit_ldmatrix(int site, u64 registers, u64 address, int count, int is_transposed) {
  int lane = me->id % WARP;
  char* rows = workbench().bytes;
  converge(site, true);
  if (lane < 8 * count) {
    address = opkit_shared_operand(site, address, true);
    move(rows + lane * ROW_PIECE, opkit_read(site, address, ROW_PIECE, ROW_PIECE, 0, 0), ROW_PIECE);
  }
  converge(site, true);
  char own[16];
  for (int i = 0; i < 2 * count; i++) {
    int row = lane / 4, column = lane % 4 * 2 + i % 2;
    int at = i / 2 * 64 + (is_transposed ? column * 8 + row : row * 8 + column);
    move(own + 2 * i, rows + 2 * at, 2);
  }
  opkit_write(site, registers, own, nullptr, 4 * count, 1, 0);
}

static double number_at(const char* bytes, int number) {
  u64 bits = 0;
  move(&bits, bytes, NUMBER_BYTES[number]);
  switch (number) {
    case F16: return opkit_widen(0, bits, 10);
    case BF16: return opkit_widen(0, bits, 7);
    case TF32: return __builtin_bit_cast(float, u32(bits) & ~0x1fffu);  // the rest is not looked at
    case F32: return __builtin_bit_cast(float, u32(bits));
    case F64: return __builtin_bit_cast(double, bits);
    case S8: return (signed char)bits;
    default: return int(bits);
  }
}

static u64 bits_of(double value, int number, bool saturates) {
  if (number == F16) return opkit_narrow(0, value, 10, NEAREST);
  if (number == F32) return __builtin_bit_cast(u32, float(value));
  if (number == F64) return __builtin_bit_cast(u64, value);
  return i64(saturates ? larger(-0x1p31, smaller(value, 0x1p31 - 1)) : value);
}

static void gather(int site, u64 fragment, Matrix matrix, double* whole) {
  const char* own = opkit_read(site, fragment, matrix.in_lane() * matrix.size(), 1, 0, 0);
  for (int i = 0; i < matrix.in_lane(); i++)
    whole[matrix.element(me->id % WARP, i)] = number_at(own + i * matrix.size(), matrix.number);
}

// d = a * b + c, summed in double and rounded once.
EXPORT void opkit_mma(int site, u64 d, u64 a, u64 b, u64 c, int m, int n, int k, int d_number,
                      int a_number, int b_number, int c_number, int saturates) {
#pragma clang fp contract(off)
  Workbench& bench = workbench();
  converge(site, false);
  gather(site, a, {MATRIX_A, a_number, m, k}, bench.a);
  gather(site, b, {MATRIX_B, b_number, n, k}, bench.b);
  converge(site, false);
  launch->tensor_core_flops += 2 * m * n * k / WARP;
  Matrix sums = {ACCUMULATOR, c_number, m, n};
  const char* before = opkit_read(site, c, sums.in_lane() * sums.size(), 1, 0, 0);
  char after[MOST_MATRIX_BYTES / WARP];
  int size = NUMBER_BYTES[d_number];
  for (int i = 0; i < sums.in_lane(); i++) {
    int at = sums.element(me->id % WARP, i);
    const double *row = bench.a + at / n * k, *column = bench.b + at % n * k;
    double sum = number_at(before + i * sums.size(), c_number);
    for (int step = 0; step < k; step++) sum += row[step] * column[step];
    u64 bits = bits_of(sum, d_number, saturates);
    move(after + i * size, &bits, size);
  }
  opkit_write(site, d, after, nullptr, sums.in_lane() * size, 1, 0);
}
