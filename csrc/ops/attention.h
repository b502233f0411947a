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

namespace fusedops::ops {

// Builds the problem one concern at a time, and keeps alive the tensors that it points into.
class Attention {
 public:
  Attention(const char* op, const AttentionArguments& a)
      : q_("q", a.q), k_("k", a.k), v_("v", a.v), call_(op, q_), packed_(a.is_packed()) {
    set_sizes();
    call_.require(a.dropout_p == 0 || a.seed || !a.with_lse, "dropout needs a seed");
    set_scores(a.scale, a.softcap, a.dropout_p, a.seed);
    if (a.offsets || a.positions) {
      call_.require(a.offsets && a.positions && !a.cu_seqlens_q, "offsets go with positions, and with no cu_seqlens");
      set_packing({{"offsets", a.offsets}, {"positions", a.positions}}, a.padded_length);
    } else if (a.cu_seqlens_q || a.cu_seqlens_k) {
      call_.require(a.cu_seqlens_q && a.cu_seqlens_k && !a.bias && !a.second_bias && !a.mask && !a.plan_bits,
                    "packed sequences take two offsets, and no mask");
      set_sequences({"cu_seqlens_q", a.cu_seqlens_q}, {"cu_seqlens_k", a.cu_seqlens_k}, a.max_seqlen_q, a.max_seqlen_k);
    }
    narrow_to_window(a.causal, a.window_left, a.window_right);
    narrow_to_offsets(a.lowest_offset, a.highest_offset);
    set_plan({{"plan_bits", a.plan_bits}, {"plan_blocks", a.plan_blocks}});
    add_bias({"bias", a.bias});
    add_bias({"second_bias", a.second_bias});
    add_mask({"mask", a.mask});
    set_empty_rows({"empty_rows", a.empty_rows});
  }

  // Call it before `run`, which fills it in.
  Tensor keep_log_sums() {
    const Operand log_sums = call_.empty(log_sums_shape(), ScalarType::Float);
    problem_.log_sums = heads_of(log_sums);
    return log_sums;
  }

  Tensor run() {
    const Operand out = empty_like(q_);
    if (out.sizes.elements() == 0) return out;
    read_inputs();
    problem_.out = heads_of(out);

    if (call_.on_gpu()) {
      cuda::attention(problem_, call_.stream(), call_.workspace());
    } else if (problem_.decodes(cpu::kMaxDecodeQueries)) {
      call_.in_parallel(cpu::kernels().decode, problem_, Index(problem_.batch) * problem_.kv_heads,
                        Index(problem_.keys) * problem_.head_dim);
    } else {
      run_on_cpu();
    }
    return out;
  }

 protected:
  void set_sizes() {
    const char* layout = packed_ ? "[tokens, heads, dim]" : "[batch, heads, tokens, dim]";
    for (const Operand* x : {&q_, &k_, &v_}) {
      call_.require_like_first(*x);
      call_.require(x->rank() == (packed_ ? 3 : 4), x->name, " has shape ", x->sizes, ", but must be ", layout);
    }
    call_.require(k_.size(-1) == q_.size(-1) && (packed_ || k_.size(0) == q_.size(0)), "k has shape ", k_.sizes,
                  ", but its ", packed_ ? "" : "batch and ", "head size must match q's ", q_.sizes);
    call_.require_shape(v_, k_.sizes);
    call_.require(k_.size(1) > 0 ? q_.size(1) % k_.size(1) == 0 : q_.size(1) == 0, "k has ", k_.size(1),
                  " heads, which does not divide q's ", q_.size(1), " heads");
    const Index dim = q_.size(-1);
    call_.require(dim >= 1 && dim <= kMaxHeadDim, "the head size is ", dim, ", but must be from 1 to ", kMaxHeadDim);
    if (call_.on_gpu()) {
      call_.require(dim % kGpuHeadStep == 0, "the head size is ", dim, ", but on a GPU it must be a multiple of ",
                    kGpuHeadStep);
      const char* obstacle = cuda::attention_obstacle(q_.dtype, call_.card());
      call_.require(obstacle == nullptr, obstacle);
    }

    const int token_axis = packed_ ? 0 : 2;
    problem_.batch = packed_ ? 0 : call_.bounded(q_.size(0), "the batch", kMaxTokens);
    problem_.heads = call_.bounded(q_.size(1), "the number of heads");
    problem_.kv_heads = int(k_.size(1));
    problem_.queries = call_.bounded(q_.size(token_axis), "the number of queries", kMaxTokens);
    problem_.keys = call_.bounded(k_.size(token_axis), "the number of keys", kMaxTokens);
    problem_.head_dim = int(dim);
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
    call_.require_shape(rows, {problem_.batch, problem_.kv_heads, 1, problem_.head_dim});
    call_.require(rows.dtype == Dtype::kFloat32, rows.name, " must be float32");
    empty_rows_ = rows.last_axis_is_dense() ? rows : call_.dense_copy(rows);
    problem_.empty_rows = empty_rows_.strided();
  }

  void set_sequences(const Operand& query_offsets, const Operand& key_offsets, Index max_queries, Index max_keys) {
    query_offsets_ = checked_offsets(query_offsets, problem_.queries, "max_seqlen_q", max_queries);
    key_offsets_ = checked_offsets(key_offsets, problem_.keys, "max_seqlen_k", max_keys);
    call_.require_shape(key_offsets_, query_offsets_.sizes);
    problem_.batch = call_.bounded(query_offsets_.size(0) - 1, "the number of sequences", kMaxTokens);
    problem_.query_offsets = static_cast<const int*>(query_offsets_.data);
    problem_.key_offsets = static_cast<const int*>(key_offsets_.data);
    problem_.longest = lesser<Index>(greater(max_queries, max_keys), kMaxTokens);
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
  Operand empty_like(const Operand& x) const {
    if (packed_) return call_.empty(x.sizes, x.type);
    const Index dim = problem_.head_dim, token = greater<Index>(x.size(1), 1) * dim;
    return call_.empty(x.sizes, {greater<Index>(x.size(2), 1) * token, dim, token, 1}, x.type);
  }

  void read_inputs() {
    problem_.q = readable(q_);
    problem_.k = readable(k_);
    problem_.v = readable(v_);
  }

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

  // Only the CPU can look at the values without stalling a stream.
  Operand checked_offsets(Operand offsets, int tokens, const char* longest_name, Index longest) const {
    call_.require_on_device(offsets);
    call_.require(offsets.type == ScalarType::Int, offsets.name, " is ", type_name(offsets.type),
                  ", but must be int32");
    call_.require(offsets.rank() == 1 && offsets.size(0) >= 1, offsets.name, " has shape ", offsets.sizes,
                  ", but must be [sequences + 1]");
    call_.require(longest >= 0, longest_name, " is ", longest, ", but must not be negative");
    if (!offsets.last_axis_is_dense()) offsets = call_.dense_copy(offsets);
    if (call_.on_gpu()) return offsets;

    const int* at = static_cast<const int*>(offsets.data);
    call_.require(at[0] == 0, offsets.name, " starts at ", at[0], ", but must start at 0");
    for (Index i = 1; i < offsets.size(0); ++i) {
      call_.require(at[i] >= at[i - 1], offsets.name, " falls from ", at[i - 1], " to ", at[i], " at index ", i);
      call_.require(at[i] <= tokens, offsets.name, " reaches ", at[i], ", but there are only ", tokens, " tokens");
      call_.require(at[i] - at[i - 1] <= longest, longest_name, " is ", longest, ", but sequence ", i - 1, " has ",
                    at[i] - at[i - 1], " tokens");
    }
    return offsets;
  }

  Strided heads_of(const Operand& x) const {
    Strided strided = x.strided();
    if (packed_) std::swap(strided.strides[1], strided.strides[2]);
    return strided;
  }

  // The kernels need a dense last axis, and on a GPU rows that start on 16 bytes. Anything else is copied.
  Strided readable(Operand& x) const {
    const bool aligned = !call_.on_gpu() || cuda::is_aligned(x.strided(), cuda::kWidestAccess / size_of(x.dtype));
    if (!x.last_axis_is_dense() || !aligned) x = call_.dense_copy(x);
    return heads_of(x);
  }

  // Masks make tiles uneven, so each thread takes the next one as it becomes free.
  void run_on_cpu() const {
    const auto kernel = cpu::kernels().attention;
    const Index items = cpu::attention_items(problem_);
    std::atomic<Index> next = 0;
    call_.in_parallel(items, Index(cpu::kTileQueries) * greater(problem_.keys, 1) * problem_.head_dim,
                      [&](Index, Index) {
                        for (Index item; (item = next++) < items;) kernel(problem_, item, item + 1);
                      });
  }

  Operand q_, k_, v_, empty_rows_, query_offsets_, key_offsets_, seed_;
  PlanTensors plan_;
  const Call call_;
  const bool packed_;
  AttentionProblem problem_ = {};
};

}  // namespace fusedops::ops
