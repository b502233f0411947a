#include <algorithm>
#include <limits>
#include <stdexcept>

#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kHopper = {"attention/hopper.cuh", "fusedops_attention_hopper"};
constexpr Kernel kAmpere = {"attention/ampere.cuh", "fusedops_attention_ampere"};
constexpr Kernel kPlan = {"attention/plan.cuh", "fusedops_attention_plan"};

struct Tile {
  int queries, keys;
};

bool runs_on_wgmma(const AttentionProblem& problem, const Card& card) {
  return card.has_wgmma() && problem.q.dtype != Dtype::kFloat32;
}

int padded_head_dim(const AttentionProblem& problem) { return ceil_div(problem.head_dim, 32) * 32; }

bool has_bias(const AttentionProblem& problem) { return problem.biases[0].dtype != Dtype::kNone; }

bool has_band(const AttentionProblem& problem) {
  return problem.band_low > -problem.keys || problem.band_high < problem.queries;
}

// The output and two tiles of scores must fit a consumer's registers. Small heads leave room for a third consumer,
// which they need: their softmax takes as long as their products. The taller tile loses when it leaves processors idle,
// or when much of it lies past the last query or outside a band.
Tile hopper_tile(const AttentionProblem& problem, const Card& card) {
  const int dim = padded_head_dim(problem);
  if (dim > 128 || has_bias(problem)) return {128, 64};
  const Index rows = Index(problem.is_packed() ? 1 : problem.batch) * problem.heads * problem.queries;
  const int span = lesser(problem.queries, problem.band_high - problem.band_low);
  const bool tall = dim <= 64 && rows > 128 * card.processors && span > (has_band(problem) ? 1024 : 128);
  return {tall ? 192 : 128, 128};
}

// Four warps take 32 queries each where registers allow, which halves the shared-memory reads of K and V. Failing that,
// a longer tile of keys saves barriers, if two blocks still fit a processor.
Tile ampere_tile(const AttentionProblem& problem, const Card& card) {
  const int dim = padded_head_dim(problem), row_bytes = dim * size_of(problem.q.dtype);
  Tile tile = {64, 64};
  if (problem.q.dtype == Dtype::kFloat32) {
    tile.keys = 32;
  } else if (dim <= 96 && !has_bias(problem)) {
    tile.queries = 128;
  } else if (dim == 128 && !has_bias(problem) && 2 * (64 + 2 * 128) * row_bytes <= card.shared_bytes) {
    tile.keys = 128;
  } else if (dim > 192) {
    tile.keys = 32;
  }
  while ((tile.queries + 2 * tile.keys) * row_bytes > card.shared_bytes) tile.keys /= 2;
  return tile;
}

Tile tile_for(const AttentionProblem& problem, const Card& card) {
  return runs_on_wgmma(problem, card) ? hopper_tile(problem, card) : ampere_tile(problem, card);
}

Variant hopper_variant(Tile tile, int dim) {
  constexpr int kRoom = kHopperSharedBytes - 1024;  // less the barriers
  const int row_bytes = ceil_div(dim, kBoxColumns) * kBoxRowBytes;
  const int query_bytes = tile.queries * row_bytes, key_value_bytes = 2 * tile.keys * row_bytes;
  const int query_stages = 2 * (query_bytes + key_value_bytes) <= kRoom ? 2 : 1;
  const int key_stages = std::min(4, (kRoom - query_stages * query_bytes) / key_value_bytes);
  const int threads = (tile.queries / 64 + 1) * kWarpgroupSize;
  return {kHopper, threads, kHopperSharedBytes, {{"kQueryStages", query_stages}, {"kKeyStages", key_stages}}};
}

Variant ampere_variant(Tile tile, int row_bytes) {
  return {kAmpere, 4 * kWarpSize, (tile.queries + 2 * tile.keys) * row_bytes, {}};
}

AttentionSchedule schedule_for(const AttentionProblem& problem, Tile tile) {
  constexpr Index kL2Share = 16 << 20;  // bytes of K and V that one group may keep in L2
  const bool packed = problem.is_packed();
  const Index streams = Index(packed ? 1 : problem.batch) * problem.heads;
  const Index slots = packed ? problem.packed_slots(tile.queries) : ceil_div(problem.queries, tile.queries);
  if (streams * slots > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("attention: batch x heads x tiles of queries must stay below 2^31");
  }
  // A group's packed sequences are not all in use at once, so it is one sequence that has to fit.
  const Index keys = packed ? ceil_div(problem.keys, problem.batch + 1) : problem.keys;
  const Index kv_bytes = 2 * std::max<Index>(keys, 1) * problem.head_dim * size_of(problem.k.dtype);
  const Index group = std::max<Index>(kL2Share / kv_bytes, 1) * (problem.heads / problem.kv_heads);
  return {int(streams), int(slots), int(std::min(group, streams)), nullptr};
}

}  // namespace

const char* attention_obstacle(Dtype dtype, const Card& card) {
  if (card.arch >= 80 || dtype == Dtype::kFloat16) return nullptr;
  return dtype == Dtype::kFloat32 ? "float32 attention needs an Ampere or later card; this one runs float16"
                                  : "bfloat16 attention needs an Ampere or later card; this one runs float16";
}

Variant attention_variant(const AttentionProblem& problem, const Card& card) {
  const Dtype dtype = problem.q.dtype;
  const int dim = padded_head_dim(problem);
  const Tile tile = tile_for(problem, card);
  const bool softcap = problem.softcap != 0.f;
  const Strided* biases = problem.biases;

  // The short form takes the largest score before scaling, which needs a positive scale and nothing else in between.
  constexpr float kSmallestLateScale = 1e-20f;
  const bool scales_first =
      softcap || has_bias(problem) || dtype == Dtype::kFloat32 || problem.scale < kSmallestLateScale;

  Variant variant =
      runs_on_wgmma(problem, card) ? hopper_variant(tile, dim) : ampere_variant(tile, dim * size_of(dtype));
  for (const Setting& setting : std::initializer_list<Setting>{
           {"kType", dtype},
           {"kHeadDim", dim},
           {"kTileQ", tile.queries},
           {"kTileK", tile.keys},
           {"kPacked", problem.is_packed()},
           {"kPlanned", problem.plan.bits != nullptr},
           {"kScalesFirst", scales_first},
           {"kSoftcap", softcap},
           {"kBias0", biases[0].dtype},
           {"kBias1", biases[1].dtype},
           {"kBiasInPairs", has_bias(problem) && !problem.is_packed() && problem.keys % 2 == 0 &&
                                is_aligned(biases[0], 2) && is_aligned(biases[1], 2)},
           {"kEmptyRows", problem.empty_rows.dtype != Dtype::kNone}}) {
    variant.add(setting);
  }
  return variant;
}

// Lengths decide the kernel, the tile, and whether the rows of a bias are aligned.
std::vector<Variant> attention_relatives(AttentionProblem problem, const Card& card) {
  std::vector<Variant> variants;
  problem.band_low = -kMaxTokens;
  problem.band_high = kMaxTokens;
  for (const int length : {1, 64, 65, 1 << 20}) {
    problem.queries = length;
    problem.keys = length + 2;
    for (Strided& bias : problem.biases) std::fill_n(bias.strides, 3, length);
    if (suits_decode(problem)) {
      variants.insert(variants.end(), {decode_variant(problem), merge_variant(problem)});
    } else {
      variants.push_back(attention_variant(problem, card));
    }
  }
  return variants;
}

void attention(const AttentionProblem& problem, const Stream& stream, const Workspace& workspace) {
  if (suits_decode(problem)) return decode(problem, stream, workspace);
  const Card& card = stream.card();
  const Variant variant = attention_variant(problem, card);
  const Tile tile = tile_for(problem, card);
  AttentionParams params = {problem, schedule_for(problem, tile)};
  const int work = params.schedule.streams * params.schedule.slots;
  const auto relatives = [&] { return attention_relatives(problem, card); };
  if (!runs_on_wgmma(problem, card)) return stream.launch(variant, work, &params, relatives);

  const bool uneven = problem.is_packed() || problem.plan.bits != nullptr || has_band(problem);
  if (uneven && work > card.processors) {
    params.schedule.counter = static_cast<int*>(workspace(1));
    stream.set_to_zero(params.schedule.counter);
  }
  const auto map = [&](const Strided& tensor, int tokens, int heads, int box_rows) {
    const Index* strides = tensor.strides;
    const int batch = problem.is_packed() ? 1 : problem.batch;
    if (tokens == 0) return TensorMap{};  // never read
    return stream.tensor_map(tensor.data, problem.head_dim,
                             {{tokens, strides[2]}, {heads, strides[1]}, {batch, strides[0]}}, box_rows);
  };
  const HopperAttentionParams hopper = {map(problem.q, problem.queries, problem.heads, tile.queries),
                                        map(problem.k, problem.keys, problem.kv_heads, tile.keys),
                                        map(problem.v, problem.keys, problem.kv_heads, tile.keys), params};
  stream.launch(variant, std::min(work, card.processors), &hopper, relatives);
}

Variant plan_variant(const MaskPlanProblem& problem) {
  const Index* strides = problem.mask.strides;
  const Index odd =
      reinterpret_cast<uintptr_t>(problem.mask.data) | strides[0] | strides[1] | strides[2] | problem.keys;
  return {kPlan,
          MaskPlan::kBlockQueries * MaskPlan::kBlockWords,
          0,
          {{"kPacked", problem.offsets != nullptr}, {"kInPairs", !problem.offsets && strides[3] == 1 && odd % 2 == 0}}};
}

void plan_mask(const MaskPlanProblem& problem, const Stream& stream) {
  const MaskPlan& plan = problem.plan;
  stream.launch(plan_variant(problem), Index(plan.batch) * plan.heads * plan.query_blocks() * plan.key_blocks, &problem,
                [&] {
                  MaskPlanProblem even = problem, odd = problem;
                  even.mask = {nullptr, {0, 0, 0, 1}};
                  even.keys = 2;
                  odd.keys = 1;
                  return std::vector{plan_variant(even), plan_variant(odd)};
                });
}

}  // namespace fusedops::cuda
