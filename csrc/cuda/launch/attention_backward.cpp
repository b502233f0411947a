#include <algorithm>
#include <utility>

#include "cuda/launch/attention_tiles.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kPrepare = {"attention_backward/prepare.cuh", "fusedops_attention_backward_prepare"};
constexpr Kernel kHopper = {"attention_backward/hopper.cuh", "fusedops_attention_backward_hopper"};
constexpr Kernel kFinish = {"attention_backward/finish.cuh", "fusedops_attention_backward_finish"};
constexpr Kernel kAmpere = {"attention_backward/ampere.cuh", "fusedops_attention_backward_ampere"};

struct Pass {
  Variant variant;
  AttentionTile tile;
  bool transposed;
  int part = 0;
};

constexpr int kLeastSide = 16;  // of a tile
constexpr int kWidestValue = 2 * kBoxColumns;

// Whether the registers of Hopper's kernel hold dk and dv.
bool fits_wgmma(const AttentionProblem& problem) {
  const bool copies_weights = problem.dropout.is_on() || problem.softcap != 0.f;
  return problem.value_dim <= kWidestValue && problem.head_dim <= (copies_weights ? 2 : 3) * kBoxColumns;
}

// The same scores, with the keys as their rows. Its heads are those of K and V.
AttentionProblem transposed(AttentionProblem problem) {
  std::swap(problem.queries, problem.keys);
  std::swap(problem.query_offsets, problem.key_offsets);
  std::swap(problem.used_queries, problem.used_keys);
  problem.band_low = -std::exchange(problem.band_high, -problem.band_low);
  for (Strided& bias : problem.biases) std::swap(bias.strides[2], bias.strides[3]);
  problem.heads = problem.kv_heads;
  return problem;
}

class Passes {
 public:
  Passes(const AttentionGradients& gradients, const Card& card)
      : problem_(gradients.forward),
        card_(card),
        bias_gradient_(gradients.d_scores.dtype != Dtype::kNone),
        on_wgmma_(runs_on_wgmma(problem_, card) && fits_wgmma(problem_)),
        head_dim_(padded_dim(problem_.widest_dim(), on_wgmma_ ? kBoxColumns : 32)),
        slot_({on_wgmma_ && head_dim_ == kBoxColumns ? 128 : 64, 0}) {
    // Atomic sums come in any order, and a slot's sums would mostly be padding if the sequences are very short.
    const bool short_sequences = problem_.is_packed() && problem_.queries / problem_.sequences() < slot_.queries / 8;
    sums_dq_ = on_wgmma_ && !gradients.reproducible && !bias_gradient_ && !short_sequences;
  }

  std::vector<Pass> list() const {
    std::vector<Pass> passes = {over_slots(kPrepare)};
    if (problem_.q.dtype == Dtype::kFloat32) passes.push_back(ampere(false, false, false));
    const int largest_for_both = problem_.q.dtype == Dtype::kFloat32 ? 64 : 128;
    if (on_wgmma_) {
      passes.push_back(hopper());
    } else if (head_dim_ <= largest_for_both) {
      passes.push_back(ampere(true, true, true));
    } else {
      add_parts(passes, ampere(true, true, false), problem_.head_dim);
      add_parts(passes, ampere(true, false, true), problem_.value_dim);
    }
    add_parts(passes, sums_dq_ ? over_slots(kFinish) : ampere(false, true, false), problem_.head_dim);
    return passes;
  }

  QueryTerms terms(int** counter, const Workspace& workspace) const {
    const AttentionSchedule slots = schedule_for(problem_, slot_);
    QueryTerms terms = {nullptr, nullptr, slots.streams, slots.slots, slot_.queries};
    const Index fields = QueryTerms::kFields * terms.queries(), sums = sums_dq_ ? terms.queries() * head_dim_ : 0;
    terms.fields = static_cast<float*>(workspace(fields + sums + 1));
    terms.dq_sums = sums_dq_ ? terms.fields + fields : nullptr;
    *counter = is_uneven(problem_) ? reinterpret_cast<int*>(terms.fields + fields + sums) : nullptr;
    return terms;
  }

 private:
  static void add_parts(std::vector<Pass>& passes, Pass pass, int result_dim) {
    for (; pass.part * kMaxResultDim < result_dim; ++pass.part) passes.push_back(pass);
  }

  Pass over_slots(const Kernel& kernel) const {
    const int warpgroups = &kernel == &kFinish ? slot_.queries * head_dim_ / (kBoxColumns * kBoxColumns) : 2;
    return {{kernel,
             warpgroups * kWarpgroupSize,
             0,
             {{"kType", problem_.q.dtype},
              {"kHeadDim", head_dim_},
              {"kValueDim", head_dim_},
              {"kTileQ", slot_.queries},
              {"kTileK", slot_.queries},
              {"kTransposed", false},
              {"kPacked", problem_.is_packed()},
              {"kPlanned", false},
              {"kScalesFirst", &kernel == &kPrepare && scales_first(problem_)}}},
            slot_,
            false};
  }

  Pass hopper() const {
    const AttentionTile tile = {128, slot_.queries};
    const int key_stages = head_dim_ == kBoxColumns && !scales_first(problem_) ? 2 : 1;  // as shared memory allows
    Variant variant = {
        kHopper, 3 * kWarpgroupSize, kHopperSharedBytes, {{"kKeyStages", key_stages}, {"kSumsDq", sums_dq_}}};
    describe_scores(variant, problem_, tile, {head_dim_, std::min(head_dim_, kWidestValue)}, true);
    return {variant, tile, true};
  }

  // A warp owns 16 rows. Its steps are as long as both its registers and shared memory allow.
  Pass ampere(bool is_transposed, bool first, bool second) const {
    const HeadDims dims(problem_);
    const int result_dims = dims.head * first + dims.value * second;
    const bool roomy = problem_.q.dtype != Dtype::kFloat32 && result_dims <= 128;
    AttentionTile tile = {64, roomy ? 64 : 32};
    int stages = 2;
    const auto bytes = [&] {
      return (tile.queries + stages * tile.keys) * (dims.head + dims.value) * size_of(problem_.q.dtype);
    };
    if (bytes() > card_.shared_bytes || result_dims > 192 + 64 * (problem_.q.dtype != Dtype::kFloat32)) tile.keys /= 2;
    if (bytes() > card_.shared_bytes) stages = 1;
    while (bytes() > card_.shared_bytes && tile.keys > kLeastSide) tile.keys /= 2;
    while (bytes() > card_.shared_bytes && tile.queries > kLeastSide) tile.queries /= 2;
    Variant variant = {kAmpere,
                       tile.queries / 16 * kWarpSize,
                       bytes(),
                       {{"kStages", stages},
                        {"kMakesFirst", first},
                        {"kMakesSecond", second},
                        {"kBiasGradient", bias_gradient_ && first && !is_transposed}}};
    describe_scores(variant, problem_, tile, dims, is_transposed);
    return {variant, tile, is_transposed};
  }

  const AttentionProblem& problem_;
  const Card& card_;
  const bool bias_gradient_, on_wgmma_;
  const int head_dim_;
  const AttentionTile slot_;
  bool sums_dq_;
};

// Each step moves 96 KiB of queries and their sums, which must come from L2. So a group has only as many streams as it
// takes to even out long and short work, and the groups are of one size, since a small last one would end late.
int group_streams(const AttentionParams& params, const Card& card) {
  const int streams = params.schedule.streams, waves = is_uneven(params.problem) ? 2 : 1;
  return ceil_div(streams, streams / clamped(waves * card.sms / params.schedule.slots, 1, streams));
}

// The passes for these lengths, for short ones and for long ones.
std::vector<Variant> relatives_of(AttentionGradients gradients, const Card& card) {
  std::vector<Variant> variants = attention_backward_variants(gradients, card);
  AttentionProblem& problem = gradients.forward;
  problem.batch = 1;
  for (const int length : {kTinySide, 1 << 20}) {
    problem.queries = problem.keys = problem.longest = length;
    for (const Variant& variant : attention_backward_variants(gradients, card)) variants.push_back(variant);
  }
  return variants;
}

void launch_hopper(const Pass& pass, const BackwardParams& params, const Stream& stream,
                   const Stream::Relatives& relatives) {
  const AttentionProblem& problem = params.common.problem;
  HopperBackwardParams hopper = {{}, {}, params};
  hopper.common.common.schedule.group_streams = group_streams(params.common, stream.card());
  for (int i = 0; i < 2; ++i) {
    const int channels = i == 0 ? problem.head_dim : problem.value_dim;
    hopper.own[i] =
        map_heads(stream, problem, params.own[i], channels, problem.queries, problem.heads, pass.tile.queries);
    hopper.streamed[i] =
        map_heads(stream, problem, params.streamed[i], channels, problem.keys, params.query_heads, pass.tile.keys);
  }
  const AttentionSchedule& schedule = params.common.schedule;
  stream.launch(pass.variant, std::min(schedule.streams * schedule.slots, stream.card().sms), hopper, relatives);
}

}  // namespace

bool attention_backward_fits(Dtype dtype, int head_dim, int value_dim, const Card& card) {
  return 2 * kLeastSide * (padded_dim(head_dim) + padded_dim(value_dim)) * size_of(dtype) <= card.shared_bytes;
}

std::vector<Variant> attention_backward_variants(const AttentionGradients& gradients, const Card& card) {
  std::vector<Variant> variants;
  for (const Pass& pass : Passes(gradients, card).list()) variants.push_back(pass.variant);
  return variants;
}

void attention_backward(const AttentionGradients& gradients, const Stream& stream, const Workspace& workspace) {
  const AttentionProblem& problem = gradients.forward;
  const Passes passes(gradients, stream.card());
  int* counter = nullptr;
  const QueryTerms terms = passes.terms(&counter, workspace);
  const Stream::Relatives relatives = [&] { return relatives_of(gradients, stream.card()); };

  for (const Pass& pass : passes.list()) {
    BackwardParams params = {{problem},
                             {problem.q, gradients.d_out},
                             {problem.k, problem.v},
                             {gradients.dq},
                             gradients.d_scores,
                             gradients.d_lse,
                             gradients.deltas,
                             terms,
                             problem.heads,
                             pass.part};
    if (pass.variant.kernel == &kPrepare) params.own[0] = problem.out;
    if (pass.transposed) {
      params.common.problem = transposed(problem);
      std::swap(params.own, params.streamed);
      params.results[0] = gradients.dk;
      params.results[1] = gradients.dv;
    }
    AttentionSchedule& schedule = params.common.schedule = schedule_for(params.common.problem, pass.tile);
    schedule.counter = counter;
    if (pass.variant.kernel == &kHopper) {
      launch_hopper(pass, params, stream, relatives);
    } else {
      stream.launch(pass.variant, Index(schedule.streams) * schedule.slots, params, relatives);
    }
  }
}

}  // namespace fusedops::cuda
