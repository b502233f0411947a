// One call of an attention op.
#pragma once

#include <atomic>
#include <cmath>

#include "cpu/kernels.h"
#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"
#include "ops/attention_arguments.h"
#include "ops/dropout.h"
#include "ops/mask_plan.h"
#include "ops/sequences.h"

namespace fusedops::ops {

// Builds the problem one concern at a time, and keeps alive the tensors that it points into.
class Attention {
 public:
  Attention(const char* op, const AttentionArguments& a)
      : q_("q", a.q), k_("k", a.k), v_("v", a.v), call_(op, q_), packed_(a.is_packed()), paged_(a.block_table) {
    call_.require(a.cu_seqlens_q || !(a.seqused_k || paged_), "seqused_k and block_table go with cu_seqlens_q");
    set_sizes();
    call_.require(a.dropout_p == 0 || a.seed || !a.with_log_sums, "dropout needs a seed");
    set_scores(a.scale, a.softcap, a.dropout_p, a.seed);
    if (a.offsets || a.positions) {
      call_.require(a.offsets && a.positions && !a.cu_seqlens_q, "offsets go with positions, and with no cu_seqlens");
      set_packing({{"offsets", a.offsets}, {"positions", a.positions}}, a.padded_length);
    } else if (a.cu_seqlens_q || a.cu_seqlens_k) {
      call_.require(a.cu_seqlens_q && a.cu_seqlens_k && !a.bias && !a.second_bias && !a.mask && !a.plan_bits,
                    "packed sequences take two offsets, and no mask");
      used_keys_ = {"seqused_k", a.seqused_k};
      table_ = {"block_table", a.block_table};
      set_sequences({"cu_seqlens_q", a.cu_seqlens_q}, {"cu_seqlens_k", a.cu_seqlens_k}, a.max_seqlen_q, a.max_seqlen_k);
    }
    narrow_to_window(a.causal, a.window_left, a.window_right);
    narrow_to_offsets(a.lowest_offset, a.highest_offset);
    set_plan({{"plan_bits", a.plan_bits}, {"plan_blocks", a.plan_blocks}});
    add_bias({"bias", a.bias});
    add_bias({"second_bias", a.second_bias});
    add_mask({"mask", a.mask});
    set_empty_rows({"empty_rows", a.empty_rows});
    set_sinks({"sinks", a.sinks});
    set_alibi({"alibi_slopes", a.alibi_slopes});
  }

 protected:
  void set_sizes() {
    for (const Operand* x : {&q_, &k_, &v_}) {
      const bool is_pool = paged_ && x != &q_;
      const char* layout = is_pool   ? "[pages, page_size, heads, dim]"
                           : packed_ ? "[tokens, heads, dim]"
                                     : "[batch, heads, tokens, dim]";
      call_.require_like_first(*x);
      call_.require(x->rank() == (packed_ && !is_pool ? 3 : 4), x->name, " has shape ", x->sizes, ", but must be ",
                    layout);
    }
    call_.require(k_.size(-1) == q_.size(-1) && (packed_ || k_.size(0) == q_.size(0)), "k has shape ", k_.sizes,
                  ", but its ", packed_ ? "" : "batch and ", "head size must match q's ", q_.sizes);
    call_.require_shape(v_, k_.sizes.without_last().followed_by({v_.size(-1)}));
    const Index kv_heads = k_.size(paged_ ? 2 : 1);
    call_.require(kv_heads > 0 ? q_.size(1) % kv_heads == 0 : q_.size(1) == 0, "k has ", kv_heads,
                  " heads, which does not divide q's ", q_.size(1), " heads");
    for (const Index dim : {q_.size(-1), v_.size(-1)})
      call_.require(dim >= 1 && dim <= kMaxHeadDim, "the head size is ", dim, ", but must be from 1 to ", kMaxHeadDim);
    if (call_.on_gpu()) {
      const char* obstacle = cuda::attention_obstacle(q_.dtype, call_.card());
      call_.require(obstacle == nullptr, obstacle);
    }

    const int token_axis = packed_ ? 0 : 2;
    problem_.batch = packed_ ? 0 : call_.bounded(q_.size(0), "the batch", kMaxTokens);
    problem_.heads = call_.bounded(q_.size(1), "the number of heads");
    problem_.kv_heads = int(kv_heads);
    problem_.queries = call_.bounded(q_.size(token_axis), "the number of queries", kMaxTokens);
    problem_.keys = call_.bounded(k_.size(token_axis), "the number of keys", kMaxTokens);
    problem_.head_dim = int(q_.size(-1));
    problem_.value_dim = int(v_.size(-1));
    problem_.padded_length = problem_.band_high = kMaxTokens;
    problem_.band_low = -kMaxTokens;
  }

  void set_scores(std::optional<double> scale, double softcap, double dropout_p, const OptionalTensor& seed) {
    problem_.scale = scale.value_or(1.0 / std::sqrt(double(problem_.head_dim)));
    problem_.softcap = softcap;
    call_.require(std::isfinite(problem_.scale), "scale is ", problem_.scale, ", but must be finite");
    call_.require(softcap == 0 || (softcap >= kMinSoftcap && softcap <= kMaxSoftcap), "softcap is ", softcap,
                  ", but must be 0, or from 1e-20 to 1e20");
    problem_.dropout = dropout_of(call_, dropout_p, seed_ = {"seed", seed});
  }

  void narrow_to_window(bool causal, Index left, Index right) {
    call_.require(left >= -1, "window_left is ", left, ", but must be a number of keys, or -1 for no limit");
    call_.require(right >= -1, "window_right is ", right, ", but must be a number of keys, or -1 for no limit");
    narrow_band(left < 0 ? -kMaxTokens : -left, causal ? 0 : right < 0 ? kMaxTokens : right);
  }

  // Bounds on key - query, both counted from the first.
  void narrow_to_offsets(std::optional<int64_t> lowest, std::optional<int64_t> highest) {
    constexpr Index kFar = Index(4) * kMaxTokens;
    const Index diagonal = problem_.keys - problem_.queries;
    narrow_band(clamped<Index>(lowest.value_or(-kFar), -kFar, kFar) - diagonal,
                clamped<Index>(highest.value_or(kFar), -kFar, kFar) - diagonal);
  }

  void add_mask(const Operand& mask) {
    if (mask.type != ScalarType::Bool) return add_bias(mask);
    call_.require(!plan_.bits, "a boolean mask and a plan cannot both be given");
    require_broadcasts(mask);
    if (scores().elements() == 0) return;
    // An axis that repeats is planned once.
    const Operand full = mask.broadcast(scores());
    Shape sizes = full.sizes;
    for (int axis = 0; axis < 3; ++axis) sizes[axis] = full.stride(axis) == 0 ? 1 : sizes[axis];
    set_plan(PlanTensors::of_mask(call_, full.view(sizes, full.strides)));
  }

  void set_plan(const PlanTensors& plan) {
    plan_ = plan;
    problem_.plan = plan_.checked(call_, scores());
  }

  void add_bias(const Operand& bias) {
    if (!bias) return;
    call_.require(bias.dtype != Dtype::kNone, bias.name, " is ", type_name(bias.type), ", but must be ",
                  std::string_view(bias.name) == "mask" ? "bool, " : "", "float32, float16 or bfloat16");
    require_broadcasts(bias);
    call_.require(problem_.biases[1].dtype == Dtype::kNone, "at most two tensors can be added to the scores");
    problem_.biases[problem_.biases[0].dtype != Dtype::kNone] = bias.strided();
  }

  void set_empty_rows(const Operand& rows) {
    if (!rows) return;
    call_.require_on_device(rows);
    call_.require_shape(rows, {problem_.batch, problem_.kv_heads, 1, problem_.value_dim});
    call_.require(rows.dtype == Dtype::kFloat32, rows.name, " must be float32");
    empty_rows_ = needs_padding(rows) ? padded_copy(rows) : rows.last_axis_is_dense() ? rows : call_.dense_copy(rows);
    problem_.empty_rows = empty_rows_.strided();
  }

  void set_sinks(const Operand& sinks) {
    if (!sinks) return;
    call_.require_floating(sinks);
    call_.require_shape(sinks, {problem_.heads});
    problem_.sinks = {sinks.data, {0, sinks.stride(0)}, sinks.dtype};
  }

  void set_alibi(const Operand& slopes) {
    if (!slopes) return;
    call_.require_on_device(slopes);
    call_.require(slopes.dtype == Dtype::kFloat32, slopes.name, " is ", type_name(slopes.type),
                  ", but must be float32");
    call_.require(!problem_.positions, slopes.name, " cannot go with positions");
    call_.require_shape(slopes, slopes.rank() == 2 ? Shape{problem_.batch, problem_.heads} : Shape{problem_.heads});
    problem_.alibi = {slopes.data, {slopes.rank() == 2 ? slopes.stride(0) : 0, slopes.stride(-1)}, slopes.dtype};
  }

  void set_sequences(const Operand& query_offsets, const Operand& key_offsets, Index max_queries, Index max_keys) {
    const Longest of_queries = {"max_seqlen_q", max_queries}, of_keys = {"max_seqlen_k", max_keys};
    for (const Longest& each : {of_queries, of_keys})
      call_.require(each.tokens >= 0, each.name, " is ", each.tokens, ", but must not be negative");
    check_offsets(call_, query_offsets_ = query_offsets, problem_.queries, of_queries);
    problem_.batch = call_.bounded(query_offsets_.size(0) - 1, "the number of sequences", kMaxTokens);
    problem_.query_offsets = ints_of(query_offsets_);
    problem_.longest = lesser<Index>(greater(max_queries, max_keys), kMaxTokens);
    problem_.longest_queries = lesser<Index>(max_queries, kMaxTokens);
    if (paged_) {
      call_.require(bool(used_keys_), "block_table needs seqused_k");
      problem_.pages = checked_pages(call_, table_, k_, problem_.batch);
      problem_.keys = lesser<Index>(problem_.batch * lesser<Index>(max_keys, problem_.pages.capacity()), kMaxTokens);
    } else {
      const Longest of_slots = {of_keys.name, used_keys_ ? kMaxTokens : max_keys};
      check_offsets(call_, key_offsets_ = key_offsets, problem_.keys, of_slots);
      call_.require_shape(key_offsets_, query_offsets_.sizes);
      problem_.key_offsets = ints_of(key_offsets_);
    }
    if (used_keys_) set_used_keys(max_keys);
  }

  void set_used_keys(Index max_keys) {
    check_counts(call_, used_keys_, problem_.batch);
    problem_.used_keys = ints_of(used_keys_);
    for (int i = 0; !call_.on_gpu() && i < problem_.batch; ++i) {
      const int used = problem_.used_keys[i], room = problem_.sequence(i).keys;
      call_.require(used == room, "seqused_k is ", used, " for sequence ", i, ", which has room for only ", room,
                    " keys");
      call_.require(used <= max_keys, "max_seqlen_k is ", max_keys, ", but sequence ", i, " has ", used, " keys");
      if (paged_) require_pages(call_, problem_.pages, table_, i, 0, used);
    }
  }

  // Self-attention over the packed rows of a padded batch.
  void set_packing(const Packing& packing, Index padded_length) {
    packing.check(call_);
    call_.require_shape(packing.positions, {problem_.queries});
    call_.require(problem_.keys == problem_.queries, "q and k must have the same rows");
    set_sequences(packing.offsets, packing.offsets, padded_length, padded_length);
    problem_.padded_length = call_.bounded(padded_length, "the padded length", kMaxTokens);
    problem_.positions = static_cast<const Index*>(packing.positions.data);
  }

  // The heads of one token lie side by side, which is how a linear reads them.
  Operand empty_heads(const Shape& sizes) const {
    if (packed_) return call_.empty(sizes, q_.type);
    const Index dim = sizes[3], token = greater<Index>(sizes[1], 1) * dim;
    return call_.empty(sizes, {greater<Index>(sizes[2], 1) * token, dim, token, 1}, q_.type);
  }

  // From here on q, k and v may be padded.
  void read_inputs() {
    problem_.q = readable(q_);
    problem_.k = readable(k_);
    problem_.v = readable(v_);
    problem_.head_dim = q_.size(-1);
    problem_.value_dim = v_.size(-1);
  }

  Shape out_shape() const { return q_.sizes.without_last().followed_by({v_.size(-1)}); }
  Shape lse_shape() const { return packed_ ? Shape{q_.size(1), q_.size(0)} : q_.sizes.without_last(); }
  Shape log_sums_shape() const { return q_.sizes.without_last().followed_by({2}); }

  Shape scores() const {
    return {problem_.batch, problem_.heads, packed_ ? problem_.padded_length : problem_.queries,
            packed_ ? problem_.padded_length : problem_.keys};
  }

  void narrow_band(Index low, Index high) {
    problem_.band_low = clamped<Index>(low, problem_.band_low, kMaxTokens);
    problem_.band_high = clamped<Index>(high, -kMaxTokens, problem_.band_high);
  }

  void require_broadcasts(const Operand& operand) const {
    call_.require_on_device(operand);
    call_.require(operand.broadcasts_to(scores()), operand.name, " has shape ", operand.sizes,
                  ", which does not broadcast to [batch, heads, queries, keys] = ", scores());
  }

  Strided heads_of(const Operand& x) const {
    Strided strided = x.strided();
    if (packed_) std::swap(strided.strides[1], strided.strides[2]);
    return strided;
  }

  // For a tensor that is shaped like `lse`.
  Strided by_query(const Operand& x) const {
    if (!x) return {};
    return {x.data, {packed_ ? 0 : x.stride(0), x.stride(-2), x.stride(-1)}, x.dtype};
  }

  // The kernels need a dense last axis, and on a GPU rows of whole runs that start on 16 bytes. Anything else is
  // copied.
  Strided readable(Operand& x) const {
    const bool aligned = !call_.on_gpu() || cuda::is_aligned(x.strided(), cuda::kWidestAccess / size_of(x.dtype));
    if (needs_padding(x)) {
      x = padded_copy(x);
    } else if (!x.last_axis_is_dense() || !aligned) {
      x = call_.dense_copy(x);
    }
    return heads_of(x);
  }

  Operand writable(const Operand& result) const { return needs_padding(result) ? padded_like(result) : result; }

  void copy_back(const Operand& result, const Operand& written) const {
    if (needs_padding(result)) call_.copy(result, written.view(result.sizes, written.strides));
  }

  bool needs_padding(const Operand& x) const { return call_.on_gpu() && x.size(-1) % kGpuHeadStep != 0; }

  Operand padded_like(const Operand& x) const {
    return call_.zeros(x.sizes.without_last().followed_by({ceil_div<Index>(x.size(-1), kGpuHeadStep) * kGpuHeadStep}),
                       x.type);
  }

  Operand padded_copy(const Operand& x) const {
    const Operand padded = padded_like(x);
    call_.copy(padded.view(x.sizes, padded.strides), x);
    return padded;
  }

  Operand q_, k_, v_, empty_rows_, query_offsets_, key_offsets_, used_keys_, table_, seed_;
  PlanTensors plan_;
  const Call call_;
  const bool packed_, paged_;
  AttentionProblem problem_ = {};
};

}  // namespace fusedops::ops
