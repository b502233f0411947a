#include "cuda/launch/attention_tiles.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kDecode = {"attention/decode.cuh", "fusedops_attention_decode"};
constexpr Kernel kMerge = {"attention/merge.cuh", "fusedops_attention_merge"};

constexpr int kDimStep = 64;

// The most warps that have room in the registers for a chunk of K and V, with two blocks on an SM. Packed sequences
// differ in length, and more and smaller blocks even that out.
int warps(const AttentionProblem& problem) { return problem.widest_dim() <= 64 && !problem.is_packed() ? 8 : 4; }

int resident_blocks(const AttentionProblem& problem) {
  if (!problem.is_packed() || problem.q.dtype == Dtype::kFloat32) return 2;
  return problem.widest_dim() <= 64 ? 4 : problem.widest_dim() <= 128 ? 3 : 2;
}

struct Splits {
  int count;
  bool clustered;
};

// The keys that the longest sequence's queries see between them.
int longest_span(const AttentionProblem& problem) {
  const Sequence longest =
      problem.is_packed() ? Sequence{0, problem.longest_queries, 0, problem.longest} : problem.whole();
  return problem.last_visible_key(longest, longest.queries - 1) + 1 - problem.first_visible_key(longest, 0);
}

// Enough to fill the card, while each warp still has two chunks. A card that is over half full is not worth the merge,
// unless the lengths differ: it then takes several waves of blocks for all SMs to end together.
// A cluster merges without a launch. That is worth two more chunks a warp, while each block has an SM to itself.
Splits splits_for(const AttentionProblem& problem, Index tiles, const Card& card) {
  constexpr int kMaxSplits = 32;
  const int rounds = ceil_div(greater(longest_span(problem), 1), DecodeParams::kChunkKeys * warps(problem) * 2);
  if (2 * tiles > card.sms) {
    constexpr int kWaves = 5, kLeastRounds = 5;
    const Index even = problem.is_packed() ? ceil_div<Index>(kWaves * resident_blocks(problem) * card.sms, tiles) : 1;
    return {clamped<int>(rounds / kLeastRounds, 1, even), false};
  }
  int cluster = DecodeParams::kTileRows;
  while (cluster * tiles > card.sms || cluster >= 2 * rounds) cluster /= 2;
  if (card.has_wgmma() && rounds <= 2 * cluster) return {cluster, cluster > 1};
  return {lesser<int>(2 * card.sms / tiles, lesser(rounds, kMaxSplits)), false};
}

}  // namespace

bool suits_decode(const AttentionProblem& problem) { return problem.decodes(DecodeParams::kMaxQueries); }

Variant decode_variant(const AttentionProblem& problem) {
  Variant variant = {kDecode,
                     warps(problem) * kWarpSize,
                     0,
                     {{"kScalesFirst", true},
                      {"kSinks", problem.sinks.dtype},
                      {"kPageRows", page_rows(problem, DecodeParams::kChunkKeys)},
                      {"kResidentBlocks", resident_blocks(problem)}}};
  describe_hook(variant, problem, HeadDims(problem, kDimStep));
  return variant;
}

Variant merge_variant(const AttentionProblem& problem) {
  return {kMerge, HeadDims(problem, kDimStep).value, 0, {{"kType", problem.q.dtype}, {"kPacked", problem.is_packed()}}};
}

void decode(const AttentionProblem& problem, const Stream& stream, const Workspace& workspace) {
  constexpr int kRows = DecodeParams::kTileRows;
  const int queries = problem.is_packed() ? problem.longest_queries : problem.queries;
  const int row_tiles = ceil_div<Index>(Index(problem.heads / problem.kv_heads) * queries, kRows);
  const Index tiles = Index(problem.batch) * problem.kv_heads * row_tiles;
  const Splits splits = splits_for(problem, tiles, stream.card());
  DecodeParams params = {problem, row_tiles, splits.count, nullptr};
  const Index blocks = tiles * splits.count;
  if (splits.count > 1 && !splits.clustered)
    params.partials = static_cast<float*>(workspace(blocks * kRows * (problem.value_dim + 2)));
  stream.launch(decode_variant(problem), {blocks, splits.clustered ? splits.count : 1}, params,
                [&] { return attention_relatives(problem, stream.card()); });
  if (params.partials != nullptr) stream.launch(merge_variant(problem), tiles * kRows, params);
}

}  // namespace fusedops::cuda
