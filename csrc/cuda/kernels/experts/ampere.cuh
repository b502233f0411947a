// The grouped products on mma.sync: for cards without wgmma, for fp32, for unaligned operands, and with a tile of 16
// rows for few tokens on every card. A block makes one tile, through a ring of stages that all its threads fill.
#pragma once

#include "experts/operand.cuh"
#include "ptx/launch.cuh"
#include "tiles/split.cuh"

namespace fusedops {

constexpr int kWarpRows = Config::kTileM / Config::kWarpsDown;
constexpr int kWarpColumns = Config::kTileN * Config::kWarpsDown / (Config::kThreads / kWarpSize);
constexpr int kSquare = 16, kDown = kWarpRows / kSquare, kAcross = kWarpColumns / kSquare;

using Left = OperandTile<Config::kTileM, Config::kGradient>;
using Right = OperandTile<Config::kTileN, Config::kGradient || Config::kTransposed>;

FUSEDOPS_INLINE u32 stage_of(int step) {
  return shared_address(dynamic_shared) + step % Config::kStages * (Left::kBytes + Right::kBytes);
}

class Loader {
 public:
  FUSEDOPS_INLINE Loader(const GroupedParams& params, const Work& work)
      : params_(params), problem_(params.problem), work_(work) {
    list_rows(0);
  }

  // Takes the steps in order. One past the last still counts as a group of copies.
  FUSEDOPS_INLINE void start(int step) {
    const int depth = step * Config::kTileK;
    if (depth < work_.depth(problem_)) {
      const Left left = {stage_of(step)};
      const Right right = {stage_of(step) + Left::kBytes};
      if constexpr (Config::kGradient) {
        left.fill([&](int i) { return gathered(problem_.left, left_rows_[i], work_.row + Left::own_column()); });
        right.fill([&](int i) {
          return gathered(problem_.right, right_rows_[i], work_.tile * Config::kTileN + Right::own_column());
        });
        list_rows(depth + Config::kTileK);
      } else {
        right.fill([&](int i) { return weights(i, depth); });
        left.fill([&](int i) { return gathered(problem_.left, left_rows_[i], depth + Left::own_column()); });
      }
    }
    commit_copies();
  }

 private:
  FUSEDOPS_INLINE void list_rows(int skipped) {
    const auto row = [&](const PairRows& operand, int within) {
      return skipped + within < work_.pairs ? row_list(params_, operand)[work_.first + skipped + within] : -1;
    };
#pragma unroll
    for (int i = 0; i < Left::kOwnRows; ++i) left_rows_[i] = row(problem_.left, Left::own_row(i));
#pragma unroll
    for (int i = 0; Config::kGradient && i < Right::kOwnRows; ++i)
      right_rows_[i] = row(problem_.right, Right::own_row(i));
  }

  FUSEDOPS_INLINE static Source gathered(const PairRows& operand, int row, int column) {
    return {row_of(operand.rows, max(row, 0)) + column, row < 0 ? 0 : operand.width - column};
  }

  FUSEDOPS_INLINE Source weights(int i, int depth) const {
    const auto [column, columns] =
        work_.column(problem_, Config::kTransposed ? Right::own_column() : Right::own_row(i));
    depth += Config::kTransposed ? Right::own_row(i) : Right::own_column();
    const int depths = problem_.left.width - depth;
    const Index* strides = problem_.weight.strides;
    const Scalar* matrix = static_cast<const Scalar*>(problem_.weight.data) + work_.expert * strides[1];
    if constexpr (Config::kTransposed) return {matrix + depth * strides[3] + column, depths > 0 ? columns : 0};
    return {matrix + column * strides[2] + depth, columns > 0 ? depths : 0};
  }

  const GroupedParams& params_;
  const GroupedProduct& problem_;
  const Work& work_;
  int left_rows_[Left::kOwnRows], right_rows_[Right::kOwnRows];
};

// The sums of 16 rows by 16 columns, in the order of a fragment.
template <Dtype kType>
struct Square {
  float sums[8] = {};

  FUSEDOPS_INLINE void add(const u32 (&a)[4], const u32 (&b)[4]) {
    mma<kType>(sums, a, b[0], b[2]);
    mma<kType>(sums + 4, a, b[1], b[3]);
  }
  FUSEDOPS_INLINE void end_stage() {}
};

// Each stage is summed by itself first, which keeps the rounding error of a deep product down.
template <>
struct Square<Dtype::kFloat32> {
  float sums[8] = {};
  SplitSum<> halves[2];

  FUSEDOPS_INLINE void add(const u32 (&a)[4], const u32 (&b)[4]) {
    const Split<4> rows = split(a), columns = split({b[0], b[2], b[1], b[3]});
    halves[0].add(rows, columns.high, columns.low);
    halves[1].add(rows, columns.high + 2, columns.low + 2);
  }

  FUSEDOPS_INLINE void end_stage() {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += halves[i / 4][i % 4];
    halves[0] = halves[1] = {};
  }
};

using Squares = Square<Config::kType>[kDown][kAcross];

FUSEDOPS_INLINE int warp_row() { return threadIdx.x / kWarpSize % Config::kWarpsDown * kWarpRows; }
FUSEDOPS_INLINE int warp_column() { return threadIdx.x / kWarpSize / Config::kWarpsDown * kWarpColumns; }

FUSEDOPS_INLINE void multiply(Squares& squares, int step) {
  const Left left = {stage_of(step)};
  const Right right = {stage_of(step) + Left::kBytes};
#pragma unroll
  for (int depth = 0; depth < Config::kTileK; depth += kStepDepth) {
    u32 a[kDown][4], b[4];
#pragma unroll
    for (int i = 0; i < kDown; ++i) left.load(a[i], warp_row() + i * kSquare, depth);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      right.load(b, warp_column() + j * kSquare, depth);
#pragma unroll
      for (int i = 0; i < kDown; ++i) squares[i][j].add(a[i], b);
    }
  }
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) squares[i / kAcross][i % kAcross].end_stage();
}

// The rounded product takes the stages' place, so that a thread can walk down a column with its gate and its `up`.
struct Result {
  static constexpr int kPadding = kRun;  // against bank conflicts

  Scalar values[Config::kTileM][Config::kTileN + kPadding];
  int rows[Config::kTileM];

  FUSEDOPS_INLINE void take(const Squares& squares, const GroupedProduct& problem, const Work& work) {
#pragma unroll
    for (int i = 0; i < 8 * kAcross; ++i) {
      const int within = warp_column() + 2 * lane_in_quad() + column_of(i);
      const auto [column, available] = work.column(problem, within);
      const bool has_bias = Config::kBias && available > 0;
      const float bias = has_bias ? to_float<Config::kType>(row_of(problem.bias, work.expert)[column]) : 0.f;
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        const int row = warp_row() + down * kSquare + lane_row() + 8 * half_of(i);
        values[row][within] = from_float<Config::kType>(squares[down][i / 8].sums[i % 8] + bias);
      }
    }
  }

  // Writes value(row, column) for a tile of kColumns, whose places `column_at` gives.
  template <int kColumns, class ColumnAt, class Value>
  FUSEDOPS_INLINE void send(const Rows& result, int count, ColumnAt column_at, Value value) const {
    static_assert(Config::kThreads % kColumns == 0);
    const int within = threadIdx.x % kColumns;
    const Work::Column column = column_at(within);
#pragma unroll 4
    for (int row = threadIdx.x / kColumns; row < (column.available > 0 ? count : 0);
         row += Config::kThreads / kColumns) {
      row_of(result, rows[row])[column.index] = value(values[row], within);
    }
  }
};
static_assert(sizeof(Result) <= Config::kStages * (Left::kBytes + Right::kBytes) && Config::kTileM <= Config::kThreads);

extern "C" __global__ void __launch_bounds__(Config::kThreads, 2)
    fusedops_experts_ampere(const __grid_constant__ GroupedParams params) {
  wait_for_previous_kernel();
  const GroupedProduct& problem = params.problem;
  const Group group = Work::group_of(params, blockIdx.x);
  if (group.expert < 0) return;
  const Work work(params, group, blockIdx.x);
  const int rows = work.rows(problem), own_row = threadIdx.x < rows ? work.result_row(params, threadIdx.x) : 0;

  Loader loader(params, work);
#pragma unroll
  for (int step = 0; step < Config::kStages - 1; ++step) loader.start(step);
  Squares squares;
  for (int step = 0; step * Config::kTileK < work.depth(problem); ++step) {
    wait_for_own_copies<Config::kStages - 2>();
    __syncthreads();  // this stage has landed, and nobody still reads the one before
    loader.start(step + Config::kStages - 1);
    if (warp_row() < rows) multiply(squares, step);
  }
  __syncthreads();

  Result& result = *reinterpret_cast<Result*>(dynamic_shared);
  result.take(squares, problem, work);
  if (threadIdx.x < rows) result.rows[threadIdx.x] = own_row;
  __syncthreads();
  if constexpr (Config::kKeeps) {
    result.send<Config::kTileN>(
        problem.before, rows, [&](int within) { return work.column(problem, within); },
        [](const Scalar* row, int within) { return row[within]; });
  }
  result.send<Work::kResultColumns>(
      problem.y, rows, [&](int within) { return work.result_column(problem, within); },
      [&](const Scalar* row, int within) {
        const int gate = Config::kInterleaved ? 2 * within : within;
        const int up = Config::kInterleaved ? gate + 1 : kInHalves ? gate + Work::kResultColumns : gate;
        return from_float<Config::kType>(
            through_gate(problem.gate, to_float<Config::kType>(row[gate]), to_float<Config::kType>(row[up])));
      });
}

}  // namespace fusedops
