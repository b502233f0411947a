#include "cuda/launch/attention_tiles.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "cuda/launch/alignment.h"

namespace fusedops::cuda {

// Hopper's kernel spends about 2 us on a piece of work, however little that holds. The mma.sync kernel hides that cost,
// since many small blocks share an SM, but is the slower on long sequences. So packed sequences count as short only if
// they are so on average, and none of them is long.
int short_side(const AttentionProblem& problem) {
  constexpr int kLongestPacked = 512;
  struct Limit {
    int side, head_dim, packed_mean;
  };
  const int tokens = greater(problem.queries, problem.keys);
  for (const Limit limit : {Limit{kTinySide, kMaxHeadDim, 56}, Limit{kSmallSide, 64, 80}, Limit{kSmallSide, 32, 128}}) {
    const bool is_short = problem.is_packed()
                              ? problem.longest <= kLongestPacked && tokens <= Index(limit.packed_mean) * problem.batch
                              : tokens <= limit.side;
    if (is_short && problem.widest_dim() <= limit.head_dim) return limit.side;
  }
  return 0;
}

// The softmax can fold the scale into its exponent only if the scale is positive, and no softcap or bias follows it.
bool scales_first(const AttentionProblem& problem) {
  constexpr float kSmallestLateScale = 1e-20f;
  return problem.softcap != 0.f || has_bias(problem) || problem.alibi.dtype != Dtype::kNone ||
         problem.q.dtype == Dtype::kFloat32 || problem.scale < kSmallestLateScale;
}

void describe_hook(Variant& variant, const AttentionProblem& problem, HeadDims dims) {
  variant.add({{"kType", problem.q.dtype},
               {"kHeadDim", dims.head},
               {"kValueDim", dims.value},
               {"kPacked", problem.is_packed()},
               {"kPlanned", problem.plan.bits != nullptr},
               {"kSoftcap", problem.softcap != 0.f},
               {"kBias0", problem.biases[0].dtype},
               {"kBias1", problem.biases[1].dtype},
               {"kAlibi", problem.alibi.dtype != Dtype::kNone}});
}

void describe_scores(Variant& variant, const AttentionProblem& problem, AttentionTile tile, HeadDims dims,
                     bool transposed) {
  const Strided* biases = problem.biases;
  const bool in_pairs = has_bias(problem) && !transposed && !problem.is_packed() && problem.keys % 2 == 0 &&
                        is_aligned(biases[0], 2) && is_aligned(biases[1], 2);
  constexpr int kFewChannels = 8;  // fp32 then takes refined products: see split.cuh
  const bool has_few_channels = lesser(problem.head_dim, problem.value_dim) <= kFewChannels;
  describe_hook(variant, problem, dims);
  variant.add({{"kTileQ", tile.queries},
               {"kTileK", tile.keys},
               {"kTransposed", transposed},
               {"kScalesFirst", scales_first(problem)},
               {"kBiasInPairs", in_pairs},
               {"kFewChannels", has_few_channels && problem.q.dtype == Dtype::kFloat32},
               {"kDropout", problem.dropout.is_on()}});
}

int page_rows(const AttentionProblem& problem, int keys) {
  if (!problem.is_paged()) return 0;
  return problem.pages.width > 1 ? std::gcd(problem.pages.size, keys) : keys;
}

AttentionSchedule schedule_for(const AttentionProblem& problem, AttentionTile tile) {
  constexpr Index kL2Share = 16 << 20;  // bytes of K and V that one group may keep in L2
  const bool packed = problem.is_packed();
  const Index streams = Index(packed ? 1 : problem.batch) * problem.heads;
  const Index slots = packed ? problem.packed_slots(tile.queries) : ceil_div(problem.queries, tile.queries);
  if (streams * slots > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("attention: batch x heads x tiles of queries must stay below 2^31");
  }
  // A group's packed sequences are not all in use at once, so it is one sequence that has to fit.
  const Index keys = packed ? ceil_div(problem.keys, problem.batch + 1) : problem.keys;
  const Index kv_bytes = std::max<Index>(keys, 1) * (problem.head_dim + problem.value_dim) * size_of(problem.k.dtype);
  const Index group = std::max<Index>(kL2Share / kv_bytes, 1) * (problem.heads / problem.kv_heads);
  return {int(streams), int(slots), int(std::min(group, streams)), nullptr};
}

TensorMap map_heads(const Stream& stream, const AttentionProblem& problem, const Strided& tensor, int channels,
                    int tokens, int heads, int box_rows) {
  const Index* strides = tensor.strides;
  const int batch = problem.is_packed() ? 1 : problem.batch;
  if (tokens == 0) return {};  // never read
  return stream.tensor_map(tensor.data, channels, {{tokens, strides[2]}, {heads, strides[1]}, {batch, strides[0]}},
                           box_rows);
}

}  // namespace fusedops::cuda
