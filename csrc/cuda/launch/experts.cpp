// The grouped products, and the sort before each.
#include "cuda/launch/experts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "cuda/launch/alignment.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kSort = {"experts/sort.cuh", "fusedops_experts_sort"};
constexpr Kernel kHopper = {"experts/hopper.cuh", "fusedops_experts_hopper"};
constexpr Kernel kAmpere = {"experts/ampere.cuh", "fusedops_experts_ampere"};

constexpr int kFewRows = 16;

struct Tile {
  int rows, columns, depth;
  int stages;  // zero on Hopper's own kernel

  bool is_hoppers() const { return stages == 0; }
};

bool has_whole_runs(const GroupedProduct& problem) {
  const Dtype dtype = problem.y.dtype;
  const int run = kWidestAccess / size_of(dtype);
  const Index* strides = problem.weight.strides;
  const Rows weight = {problem.weight.data, strides[1] | strides[problem.is_transposed() ? 3 : 2], dtype};
  const auto is_near = [&](const Rows& rows) {
    return rows.stride * size_of(dtype) <= std::numeric_limits<unsigned>::max();
  };
  return problem.left.width > 0 && problem.gate.inner(problem.columns) % run == 0 && is_near(problem.left.rows) &&
         is_near(problem.right.rows) &&
         widest_vector(run, problem.left.width, {problem.left.rows, problem.right.rows, weight, problem.bias}) == run;
}

// Most experts then fit one small tile, which reads their weights at the memory's speed.
bool has_few_rows(const Routing& routing) {
  return routing.tokens <= kFewRows || routing.pairs() <= Index(kFewRows / 2) * routing.experts;
}

Tile tile_for(const GroupedProduct& problem, const Card& card) {
  constexpr int kFewRowsDepthBytes = 256;
  const int size = size_of(problem.y.dtype);
  if (!problem.is_gradient() && has_few_rows(problem.routing)) return {kFewRows, 64, kFewRowsDepthBytes / size, 3};
  if (size == sizeof(float)) return {64, 64, 64, 3};
  return card.has_wgmma() && has_whole_runs(problem) ? Tile{128, 256, kBoxColumns, 0} : Tile{128, 128, 32, 3};
}

// Only weights, which come by TMA, can be shared.
int cluster_for(const GroupedProduct& problem) { return problem.is_gradient() ? 1 : 2; }

Variant variant_for(const GroupedProduct& problem, Tile tile) {
  Variant variant = tile.is_hoppers()
                        ? Variant(kHopper, 3 * kWarpgroupSize, kHopperSharedBytes, {{"kCluster", cluster_for(problem)}})
                        : Variant(kAmpere, kWarpgroupSize,
                                  tile.stages * (tile.rows + tile.columns) * tile.depth * size_of(problem.y.dtype),
                                  {{"kTileK", tile.depth},
                                   {"kStages", tile.stages},
                                   {"kWarpsDown", tile.rows == kFewRows ? 1 : 2},
                                   {"kAligned", has_whole_runs(problem)}});
  variant.add({{"kType", problem.y.dtype},
               {"kTileM", tile.rows},
               {"kTileN", tile.columns},
               {"kGradient", problem.is_gradient()},
               {"kTransposed", !problem.is_gradient() && problem.is_transposed()},
               {"kBias", problem.bias.dtype != Dtype::kNone},
               {"kKeeps", problem.before.dtype != Dtype::kNone}});
  describe_gate(variant, problem.gate);
  return variant;
}

// Groups are tiles of `tile_rows`, or without those whole experts.
Sorted sort(const Routing& routing, int tile_rows, const Stream& stream, const Workspace& workspace) {
  constexpr int kBlockPairs = 1024, kMaxBlocks = 64, kGroupWords = sizeof(Group) / sizeof(int);
  const int pairs = routing.pairs(), blocks = clamped(pairs / kBlockPairs, 1, kMaxBlocks);
  const int groups = tile_rows == 0 ? routing.experts : std::min(pairs, pairs / tile_rows + routing.experts);
  int* words = static_cast<int*>(workspace(Index(groups) * kGroupWords + Index(2) * pairs + blocks * routing.experts));
  int* lists = words + Index(groups) * kGroupWords;
  SortParams params = {routing,
                       {reinterpret_cast<Group*>(words), groups, lists, lists + pairs},
                       lists + Index(2) * pairs,
                       tile_rows,
                       true};
  if (blocks > 1) stream.launch(sort_variant(), blocks, params);
  params.only_counts = false;
  stream.launch(sort_variant(), blocks, params);
  return params.sorted;
}

TensorMap map_weights(const GroupedProduct& problem, const Stream& stream) {
  if (problem.is_gradient()) return {};
  const Index* strides = problem.weight.strides;
  const bool transposed = problem.is_transposed();
  const MapAxis slow = {transposed ? problem.left.width : problem.columns, strides[transposed ? 3 : 2]};
  return stream.tensor_map(problem.weight.data, transposed ? problem.columns : problem.left.width,
                           {slow, {problem.routing.experts, strides[1]}, {1, 0}}, kBoxColumns);
}

}  // namespace

const char* experts_obstacle(Dtype dtype, const Card& card) {
  return card.arch >= 80 || dtype == Dtype::kFloat16
             ? nullptr
             : "float32 and bfloat16 experts need an Ampere or later card; this one runs float16";
}

void describe_gate(Variant& variant, const Gate& gate) {
  variant.add({{"kActivation", gate.activation},
               {"kHasUp", gate.has_up},
               {"kInterleaved", gate.interleaved},
               {"kLimits", std::isfinite(gate.limit) || gate.up_offset != 0.f}});
}

Variant sort_variant() { return {kSort, 8 * kWarpSize, 0, {}}; }

Variant grouped_variant(const GroupedProduct& problem, const Card& card) {
  return variant_for(problem, tile_for(problem, card));
}

void grouped_products(std::initializer_list<GroupedProduct> problems, const Stream& stream,
                      const Workspace& workspace) {
  const Card& card = stream.card();
  Sorted sorted = {};
  int sorted_rows = -1;
  for (const GroupedProduct& problem : problems) {
    const Tile tile = tile_for(problem, card);
    const int tile_rows = problem.is_gradient() ? 0 : tile.rows;
    if (tile_rows != sorted_rows) sorted = sort(problem.routing, sorted_rows = tile_rows, stream, workspace);
    const GroupedParams params = {problem, sorted, problem.is_gradient() ? ceil_div(problem.left.width, tile.rows) : 1,
                                  ceil_div(problem.columns, tile.columns)};
    const Index tiles = Index(sorted.group_count) * params.down * params.across;
    if (tiles > std::numeric_limits<int>::max()) throw std::invalid_argument("experts: the tiles must stay below 2^31");
    const auto relatives = [&] {
      std::vector<Variant> variants;
      for (GroupedProduct other : problems) {
        for (const int tokens : {1, kMaxPairs / greater(other.routing.chosen, 1)}) {
          other.routing.tokens = tokens;
          variants.push_back(grouped_variant(other, card));
        }
      }
      return variants;
    };
    if (tile.is_hoppers()) {
      const Index cluster = cluster_for(problem);
      stream.launch(variant_for(problem, tile), std::min(ceil_div(tiles, cluster), card.sms / cluster) * cluster,
                    HopperGroupedParams{map_weights(problem, stream), params}, relatives);
    } else {
      stream.launch(variant_for(problem, tile), tiles, params, relatives);
    }
  }
}

}  // namespace fusedops::cuda
