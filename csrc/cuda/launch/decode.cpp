#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kDecode = {"attention/decode.cuh", "fusedops_attention_decode"};
constexpr Kernel kMerge = {"attention/merge.cuh", "fusedops_attention_merge"};

int padded_head_dim(const AttentionProblem& problem) { return ceil_div(problem.head_dim, 64) * 64; }

// The most warps that have room in the registers for a chunk of K and V, with two blocks on an SM.
int warps(const AttentionProblem& problem) { return problem.head_dim <= 64 ? 8 : 4; }

struct Splits {
  int count;
  bool clustered;
};

// Enough to fill the card, while each warp still has two chunks. A card that is over half full is not worth the merge.
// A cluster merges without a launch. That is worth two more chunks a warp, while each block has an SM to itself.
Splits splits_for(const AttentionProblem& problem, Index tiles, const Card& card) {
  constexpr int kMaxSplits = 32;
  if (2 * tiles > card.sms) return {1, false};
  const int span = problem.last_visible_key(problem.whole(), problem.queries - 1) + 1 -
                   problem.first_visible_key(problem.whole(), 0);
  const int rounds = ceil_div(greater(span, 1), DecodeParams::kChunkKeys * warps(problem) * 2);
  int cluster = DecodeParams::kTileRows;
  while (cluster * tiles > card.sms || cluster >= 2 * rounds) cluster /= 2;
  if (card.has_wgmma() && rounds <= 2 * cluster) return {cluster, cluster > 1};
  return {lesser<int>(2 * card.sms / tiles, lesser(rounds, kMaxSplits)), false};
}

}  // namespace

bool suits_decode(const AttentionProblem& problem) { return problem.decodes(DecodeParams::kMaxQueries); }

Variant decode_variant(const AttentionProblem& problem) {
  return {kDecode,
          warps(problem) * kWarpSize,
          0,
          {{"kType", problem.q.dtype},
           {"kHeadDim", padded_head_dim(problem)},
           {"kPlanned", problem.plan.bits != nullptr},
           {"kScalesFirst", true},
           {"kSoftcap", problem.softcap != 0.f},
           {"kBias0", problem.biases[0].dtype},
           {"kBias1", problem.biases[1].dtype}}};
}

Variant merge_variant(const AttentionProblem& problem) {
  return {kMerge, padded_head_dim(problem), 0, {{"kType", problem.q.dtype}}};
}

void decode(const AttentionProblem& problem, const Stream& stream, const Workspace& workspace) {
  constexpr int kRows = DecodeParams::kTileRows;
  const int row_tiles = ceil_div<Index>(Index(problem.heads / problem.kv_heads) * problem.queries, kRows);
  const Index tiles = Index(problem.batch) * problem.kv_heads * row_tiles;
  const Splits splits = splits_for(problem, tiles, stream.card());
  DecodeParams params = {problem, row_tiles, splits.count, nullptr};
  const Index blocks = tiles * splits.count;
  if (splits.count > 1 && !splits.clustered)
    params.partials = static_cast<float*>(workspace(blocks * kRows * (problem.head_dim + 2)));
  stream.launch(decode_variant(problem), {blocks, splits.clustered ? splits.count : 1}, params,
                [&] { return attention_relatives(problem, stream.card()); });
  if (params.partials != nullptr) stream.launch(merge_variant(problem), tiles * kRows, params);
}

}  // namespace fusedops::cuda
