// The epilogue of Hopper's grouped products. A warp passes its 16 rows through the gate, and sends each to its place.
#pragma once

#include "experts/work.cuh"
#include "tiles/box.cuh"
#include "tiles/swizzled.cuh"

namespace fusedops {

using Sums = Fragment<Config::kTileN>;

FUSEDOPS_INLINE void start_from_bias(Sums& sums, const GroupedProduct& problem, const Work& work) {
  const u32* bias = reinterpret_cast<const u32*>(row_of(problem.bias, work.expert)) + lane_in_quad();
#pragma unroll
  for (int i = 0; i < Config::kTileN / 2; i += 4) {
    const auto [column, available] = work.column(problem, column_of(i));
    const float2 pair = unpack<Config::kType>(Config::kBias && available > 0 ? bias[column / 2] : 0);
    sums[i] = sums[i + 2] = pair.x;
    sums[i + 1] = sums[i + 3] = pair.y;
  }
}

class Scatter {
 public:
  // The warp's own shared memory, in which 64 columns are regrouped into runs of 16 bytes.
  using Patch = SwizzledTile<kFragmentRows, kBoxRowBytes>;

  FUSEDOPS_INLINE Scatter(const GroupedParams& params, const Work& work, int first_row, Patch patch)
      : problem_(params.problem), work_(work), patch_(patch), is_empty_(first_row >= work.rows(problem_)) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = first_row + own_row(i);
      rows_[i] = row < work.rows(problem_) ? work.result_row(params, row) : -1;
    }
  }

  FUSEDOPS_INLINE void finish(const Sums& sums) const {
    if (is_empty_) return;
#pragma unroll
    for (int box = 0; Config::kKeeps && box < Config::kTileN; box += kBoxColumns) {
      if (work_.column(problem_, box).available <= 0) continue;
      stage([&](int i) { return sums[box / 2 + i]; });
      send(problem_.before, work_.column(problem_, box));
    }
#pragma unroll
    for (int box = 0; box < Work::kResultColumns; box += kBoxColumns) {
      if (work_.result_column(problem_, box).available <= 0) break;
      if constexpr (Config::kInterleaved) {
        stage_interleaved(sums + box);
      } else {
        constexpr int kToUp = kInHalves ? Config::kTileN / 4 : 0;
        stage([&](int i) { return through_gate(problem_.gate, sums[box / 2 + i], sums[box / 2 + i + kToUp]); });
      }
      send(problem_.y, work_.result_column(problem_, box));
    }
  }

 private:
  static constexpr int kRowsAtOnce = kWarpSize / Patch::kChunks, kOwnRows = kFragmentRows / kRowsAtOnce;
  static constexpr int kRun = kChunkBytes / sizeof(Scalar);

  FUSEDOPS_INLINE static int own_row(int i) { return lane_index() / Patch::kChunks + i * kRowsAtOnce; }

  template <class Value>
  FUSEDOPS_INLINE void stage(Value value) const {
    Box box;
#pragma unroll
    for (int i = 0; i < kBoxColumns / 4; ++i) box[i] = pack<Config::kType>(value(2 * i), value(2 * i + 1));
    __syncwarp();
    store_box_rows(patch_.base, box);
  }

  // A lane's two adjacent columns make one result, so the results are not in a fragment's order.
  FUSEDOPS_INLINE void stage_interleaved(const float* sums) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxColumns; i += 2) {
      const int column = column_of(i) / 2;
      const u32 chunk = patch_.address(lane_row(), 0, 8 * half_of(i), column / kRun);
      store_shared_half(chunk + (column % kRun + lane_in_quad()) * sizeof(Scalar),
                        from_float<Config::kType>(through_gate(problem_.gate, sums[i], sums[i + 1])));
    }
  }

  FUSEDOPS_INLINE void send(const Rows& result, Work::Column first) const {
    const int chunk = lane_index() % Patch::kChunks;
    __syncwarp();
    uint4 runs[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) runs[i] = load_shared_run(patch_.address(own_row(i), chunk));
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (rows_[i] >= 0 && chunk * kRun < first.available)
        *reinterpret_cast<uint4*>(row_of(result, rows_[i]) + first.index + chunk * kRun) = runs[i];
    }
  }

  const GroupedProduct& problem_;
  const Work work_;
  const Patch patch_;
  const bool is_empty_;
  int rows_[kOwnRows];
};

}  // namespace fusedops
