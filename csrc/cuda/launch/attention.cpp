#include <algorithm>

#include "cuda/launch/attention_tiles.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

using Tile = AttentionTile;

constexpr Kernel kHopper = {"attention/hopper.cuh", "fusedops_attention_hopper"};
constexpr Kernel kCounter = {"attention/counter.cuh", "fusedops_attention_counter"};
constexpr Kernel kAmpere = {"attention/ampere.cuh", "fusedops_attention_ampere"};

// One tile that holds a whole sequence, where Hopper's own would be a quarter empty or more. No second one could follow
// it, since a tile of keys must lie within a block of the plan.
constexpr int kWholeSide = 96;

bool is_one_tile(const AttentionProblem& problem, const Card& card) {
  return runs_on_wgmma(problem, card) && !problem.is_packed() && problem.widest_dim() <= 64 && !has_bias(problem) &&
         !problem.dropout.is_on() && greater(problem.queries, problem.keys) <= kWholeSide;
}

bool takes_hopper_kernel(const AttentionProblem& problem, const Card& card) {
  return runs_on_wgmma(problem, card) && !is_one_tile(problem, card);
}

// The counter costs a launch, which a few rounds of short pieces cannot repay.
bool wants_counter(const AttentionProblem& problem, int work, const Card& card) {
  constexpr int kFewRounds = 3, kShortKeys = 256;
  const bool is_short = (problem.is_packed() ? problem.longest : problem.keys) <= kShortKeys;
  return is_uneven(problem) && work > (is_short ? kFewRounds : 1) * card.sms;
}

// An image's patches and its class token often end just past a tile, so a few tiles share the keys evenly. Under a
// mask the length changes from call to call, which would build more kernels, and a plan's blocks fix the tile.
int key_tile(const AttentionProblem& problem) {
  constexpr int kWhole = 128, kLeast = 96, kStep = 16;
  if (is_uneven(problem) || problem.is_paged() || problem.dropout.is_on() || problem.keys <= kWhole) return kWhole;
  return greater(ceil_div(problem.keys, ceil_div(problem.keys, kWhole) * kStep) * kStep, kLeast);
}

// The output and two tiles of scores must fit a consumer's registers. Small heads leave room for a third consumer,
// which they need: their softmax takes as long as their products. The taller tile loses when it leaves SMs idle,
// when it makes no fewer tiles, or when much of it lies outside a band, as it may under any mask that varies by query.
// It has no registers for dropout, a second bias, or a bias that is read by position.
Tile hopper_tile(const AttentionProblem& problem, const Card& card) {
  const HeadDims dims(problem);
  if (dims.head > kMaxResultDim) return {64, 32};  // all that shared memory holds
  const Index rows = Index(problem.is_packed() ? 1 : problem.batch) * problem.heads * problem.queries;
  const int span = lesser(problem.queries, problem.band_high - problem.band_low);
  const bool slanted = has_band(problem) || problem.plan.queries > 1;
  const bool heavy = problem.dropout.is_on() || problem.biases[problem.is_packed() ? 0 : 1].dtype != Dtype::kNone;
  const bool tall = dims.widest() <= 64 && !heavy && rows > 128 * card.sms &&
                    (slanted ? span > 1024 : ceil_div(span, 192) < ceil_div(span, 128));
  return {tall ? 192 : 128, dims.head > 192 || dims.value > 128 || has_bias(problem) ? 64 : key_tile(problem)};
}

int ampere_bytes(Tile tile, const AttentionProblem& problem) {
  const HeadDims dims(problem);
  return ((tile.queries + tile.keys) * dims.head + tile.keys * dims.value) * size_of(problem.q.dtype);
}

// Four warps take 32 queries each where registers allow, which halves the shared-memory reads of K and V. Failing that,
// a longer tile of keys saves barriers, if two blocks still fit an SM.
Tile ampere_tile(const AttentionProblem& problem, const Card& card) {
  constexpr int kLeastKeys = 16;
  const int dim = HeadDims(problem).widest();
  Tile tile = {64, 64};
  if (problem.q.dtype == Dtype::kFloat32) {
    tile.keys = 32;
  } else if (dim <= 96 && !has_bias(problem) && !problem.dropout.is_on()) {
    tile.queries = 128;
  } else if (dim == 128 && !has_bias(problem) && !problem.dropout.is_on() &&
             2 * ampere_bytes({64, 128}, problem) <= card.shared_bytes) {
    tile.keys = 128;
  } else if (dim > 192) {
    tile.keys = 32;
  }
  if (const int side = short_side(problem)) tile = {side, lesser(tile.keys, side)};
  while (ampere_bytes(tile, problem) > card.shared_bytes) (tile.keys > kLeastKeys ? tile.keys : tile.queries) /= 2;
  return tile;
}

Tile tile_for(const AttentionProblem& problem, const Card& card) {
  if (is_one_tile(problem, card)) return {kWholeSide, kWholeSide};
  return runs_on_wgmma(problem, card) ? hopper_tile(problem, card) : ampere_tile(problem, card);
}

Variant hopper_variant(Tile tile, HeadDims dims) {
  const int room = kHopperSharedBytes - 1024 - tile.queries * kBoxRowBytes;  // less the barriers and the staging
  const auto row_bytes = [](int dim) { return ceil_div(dim, kBoxColumns) * kBoxRowBytes; };
  const int query_bytes = tile.queries * row_bytes(dims.head);
  const int key_value_bytes = tile.keys * (row_bytes(dims.head) + row_bytes(dims.value));
  // A third stage of queries keeps the loads ahead when pieces of work have a single tile of keys.
  constexpr int kMaxKeyStages = 4;
  const auto fits = [&](int queries, int keys) { return queries * query_bytes + keys * key_value_bytes <= room; };
  const int query_stages = fits(3, kMaxKeyStages) ? 3 : fits(2, 2) ? 2 : 1;
  const int key_stages = std::min(kMaxKeyStages, (room - query_stages * query_bytes) / key_value_bytes);
  const int threads = (tile.queries / 64 + 1) * kWarpgroupSize;
  return {kHopper, threads, kHopperSharedBytes, {{"kQueryStages", query_stages}, {"kKeyStages", key_stages}}};
}

// A block with a short sequence mostly waits for memory. Holding its registers down, so that more share an SM,
// gains more than the few words that then spill. A bias needs more of them, and Blackwell would spill too many.
Variant ampere_variant(Tile tile, const AttentionProblem& problem, const Card& card) {
  const bool is_whole = is_one_tile(problem, card);
  const int dim = HeadDims(problem).widest(), warps = std::min(is_whole ? 6 : 4, tile.queries / 16);
  const int bytes = ampere_bytes(tile, problem);
  const bool crowds = short_side(problem) > 0 && problem.q.dtype != Dtype::kFloat32 && dim <= 128 && card.arch < 100;
  const int resident_warps = dim > 64 || has_bias(problem) ? 16 : dim > 32 ? 20 : 24;
  const int blocks = is_whole ? 3 : crowds ? std::min(resident_warps / warps, card.shared_bytes / bytes) : 2;
  // fp32 uses every register, so K and V share their bounds where they can.
  const bool equal_dims = problem.q.dtype == Dtype::kFloat32 && problem.head_dim == problem.value_dim;
  return {kAmpere, warps * kWarpSize, bytes, {{"kResidentBlocks", blocks}, {"kEqualDims", equal_dims}}};
}

TensorMap map_keys(const Stream& stream, const AttentionProblem& problem, const Strided& tensor, int channels,
                   int keys) {
  if (!problem.is_paged()) return map_heads(stream, problem, tensor, channels, problem.keys, problem.kv_heads, keys);
  const Pages& pages = problem.pages;
  if (pages.capacity() == 0) return {};  // never read
  const Index* strides = tensor.strides;
  return stream.tensor_map(tensor.data, channels,
                           {{pages.size, strides[2]}, {problem.kv_heads, strides[1]}, {pages.count, strides[0]}},
                           page_rows(problem, keys));
}

// The same scores, for some of V's channels.
AttentionProblem with_channels(AttentionProblem problem, int first, int count) {
  for (Strided* tensor : {&problem.v, &problem.out, &problem.empty_rows}) {
    if (tensor->data != nullptr) tensor->data = static_cast<char*>(tensor->data) + first * size_of(tensor->dtype);
  }
  problem.value_dim = count;
  return problem;
}

}  // namespace

const char* attention_obstacle(Dtype dtype, const Card& card) {
  if (card.arch >= 80 || dtype == Dtype::kFloat16) return nullptr;
  return dtype == Dtype::kFloat32 ? "float32 attention needs an Ampere or later card; this one runs float16"
                                  : "bfloat16 attention needs an Ampere or later card; this one runs float16";
}

Variant attention_variant(const AttentionProblem& problem, const Card& card) {
  const HeadDims dims(problem);
  const Tile tile = tile_for(problem, card);
  Variant variant =
      takes_hopper_kernel(problem, card) ? hopper_variant(tile, dims) : ampere_variant(tile, problem, card);
  describe_scores(variant, problem, tile, dims, /*transposed=*/false);
  variant.add({{"kEmptyRows", problem.empty_rows.dtype != Dtype::kNone},
               {"kSinks", problem.sinks.dtype},
               {"kPageRows", page_rows(problem, tile.keys)}});
  return variant;
}

Variant counter_variant() { return {kCounter, 1, 0, {}}; }

// Lengths decide the kernel, the tile, and whether the rows of a bias are aligned.
std::vector<Variant> attention_relatives(AttentionProblem problem, const Card& card) {
  constexpr int kLong = 1 << 20;
  std::vector<Variant> variants;
  if (may_run_on_wgmma(problem, card)) variants.push_back(counter_variant());
  if (may_run_on_wgmma(problem, card) && !is_uneven(problem)) {
    AttentionProblem even = problem;
    for (const int keys : {192, 224}) {
      even.queries = even.keys = keys;
      for (const int batch : {1, kLong}) even.batch = batch, variants.push_back(attention_variant(even, card));
    }
  }
  problem.batch = 1;
  problem.band_low = -kMaxTokens;
  problem.band_high = kMaxTokens;
  for (const int length :
       {1, kTinySide - 3, kTinySide - 2, kSmallSide - 3, kSmallSide - 2, kWholeSide - 2, 253, 254, kLong - 1, kLong}) {
    problem.queries = problem.longest_queries = length;
    problem.keys = problem.longest = length + 2;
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
  if (problem.value_dim > kMaxResultDim) {
    const int half = ceil_div(problem.value_dim, 2 * kGpuHeadStep) * kGpuHeadStep;
    attention(with_channels(problem, 0, half), stream, workspace);
    return attention(with_channels(problem, half, problem.value_dim - half), stream, workspace);
  }
  if (suits_decode(problem)) return decode(problem, stream, workspace);
  const Card& card = stream.card();
  const Variant variant = attention_variant(problem, card);
  const Tile tile = tile_for(problem, card);
  AttentionParams params = {problem, schedule_for(problem, tile)};
  const int work = params.schedule.streams * params.schedule.slots;
  const auto relatives = [&] { return attention_relatives(problem, card); };
  if (!takes_hopper_kernel(problem, card)) return stream.launch(variant, work, params, relatives);

  if (wants_counter(problem, work, card)) {
    params.schedule.counter = static_cast<int*>(workspace(1));
    stream.launch(counter_variant(), 1, params.schedule.counter);
  }
  const HopperAttentionParams hopper = {
      map_heads(stream, problem, problem.q, problem.head_dim, problem.queries, problem.heads, tile.queries),
      map_keys(stream, problem, problem.k, problem.head_dim, tile.keys),
      map_keys(stream, problem, problem.v, problem.value_dim, tile.keys), params};
  stream.launch(variant, std::min(work, card.sms), hopper, relatives);
}

}  // namespace fusedops::cuda
