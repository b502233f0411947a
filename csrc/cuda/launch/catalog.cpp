// The catalog is made by asking the real choosers about made-up problems, so it cannot drift from what is launched.
#include <cmath>

#include "cuda/launch/experts.h"

namespace fusedops::cuda {
namespace {

using Catalog = std::vector<CatalogEntry>;

constexpr Dtype kFloat = Dtype::kFloat32, kHalf = Dtype::kFloat16, kNone = Dtype::kNone;

Strided dense(Dtype dtype) { return {nullptr, {0, 0, 0, 1}, dtype}; }
Rows rows(Dtype dtype) { return {nullptr, 0, dtype}; }

Dropout some_dropout() {
  static const unsigned long long seed = 0;
  return {&seed};
}

AttentionProblem attention_problem(Dtype dtype, int head_dim) {
  AttentionProblem problem = {};
  problem.q = problem.k = problem.v = dense(dtype);
  problem.batch = problem.heads = problem.kv_heads = 16;
  problem.queries = problem.keys = 4096;
  problem.head_dim = problem.value_dim = head_dim;
  problem.band_low = -kMaxTokens;
  problem.band_high = kMaxTokens;
  problem.scale = 1.f;
  return problem;
}

void add_attention(Catalog& catalog, const Card& card, Dtype narrow) {
  static unsigned present[1];
  const auto add = [&](Dtype dtype, int head_dim, bool hot, auto change) {
    if (attention_obstacle(dtype, card) != nullptr) return;
    AttentionProblem problem = attention_problem(dtype, head_dim);
    change(problem);
    problem.value_dim = lesser(problem.value_dim, kMaxResultDim);
    catalog.push_back({suits_decode(problem) ? decode_variant(problem) : attention_variant(problem, card), hot});
    if (suits_decode(problem) && !hot) catalog.push_back({merge_variant(problem), true});
  };
  const auto add_backward = [&](Dtype dtype, int head_dim, bool hot, auto change) {
    if (attention_obstacle(dtype, card) != nullptr) return;
    AttentionGradients gradients = {attention_problem(dtype, head_dim)};
    change(gradients.forward);
    if (!attention_backward_fits(dtype, head_dim, gradients.forward.value_dim, card)) return;
    gradients.d_scores = gradients.forward.biases[1];
    for (const Variant& variant : attention_backward_variants(gradients, card)) catalog.push_back({variant, hot});
  };
  const auto plain = [](AttentionProblem&) {};
  const auto planned = [](AttentionProblem& problem) { problem.plan.bits = present; };
  const auto packed = [](AttentionProblem& problem) { problem.query_offsets = reinterpret_cast<int*>(present); };
  const auto brief = [&](int length) {
    return [=](AttentionProblem& problem) {
      planned(problem);
      problem.queries = problem.keys = length;
    };
  };
  const auto biased = [&](AttentionProblem& problem) { problem.biases[0] = dense(problem.q.dtype); };
  const auto everything = [&](AttentionProblem& problem) {
    planned(problem);
    problem.keys = 4095;
    problem.softcap = 30.f;
    problem.biases[0] = dense(problem.q.dtype);
    problem.biases[1] = problem.empty_rows = problem.alibi = problem.sinks = dense(kFloat);
  };
  const auto decoding = [&](AttentionProblem& problem) {
    planned(problem);
    problem.queries = 1;
  };
  const auto dropping = [&](AttentionProblem& problem) {
    planned(problem);
    problem.dropout = some_dropout();
  };
  const auto sinking = [](AttentionProblem& problem) { problem.sinks = dense(problem.q.dtype); };
  const auto latent = [](AttentionProblem& problem) { problem.value_dim = 128; };
  const auto paged = [&](int size, int queries) {
    return [=](AttentionProblem& problem) {
      packed(problem);
      problem.used_keys = problem.query_offsets;
      problem.pages = {problem.query_offsets, 2, 2, size, 2};
      problem.longest = problem.keys;
      problem.longest_queries = queries;
    };
  };
  const auto both = [](auto first, auto second) {
    return [=](AttentionProblem& problem) {
      first(problem);
      second(problem);
    };
  };

  for (const int head_dim : {64, 128}) {
    add(kHalf, head_dim, true, plain);
    for (const int tokens : {197, 257})
      add(narrow, head_dim, true, [=](AttentionProblem& problem) { problem.queries = problem.keys = tokens; });
    add(narrow, head_dim, true, planned);
    add(narrow, head_dim, true, both(packed, planned));
    add(narrow, head_dim, true, decoding);
    add(narrow, head_dim, head_dim == 64, paged(16, 1));  // a third block on an SM is worth a few spilled words
    add(narrow, head_dim, true, paged(head_dim == 64 ? 256 : 16, 4096));
  }
  add(narrow, 64, true, both(sinking, planned));
  add(narrow, 192, true, latent);
  add(narrow, 192, true, both(latent, decoding));
  add(narrow, 512, false, planned);
  add(narrow, 512, false, both(sinking, paged(16, 1)));
  add(kFloat, 512, false, paged(16, 4096));
  catalog.push_back({append_variant({{}, dense(narrow)}), true});
  add(narrow, 32, true, brief(128));
  add(narrow, 32, true, brief(96));
  add(narrow, 64, false, brief(96));  // this and the next two spill a few words on purpose: see ampere_variant
  add(narrow, 64, false, brief(64));
  add(narrow, 32, false, both(packed, brief(32)));
  add(narrow, 64, true, both(biased, brief(64)));
  add(kFloat, 256, false, brief(32));
  add(narrow, 64, true, biased);
  add(narrow, 96, false, everything);
  add(narrow, 64, false, both(packed, biased));
  add(narrow, 256, false, both(everything, decoding));
  add(narrow, 160, false, plain);
  add(narrow, 256, false, planned);
  add(kFloat, 64, true, planned);
  add(kFloat, 128, false, decoding);
  add(kFloat, 256, false, packed);
  add(narrow, 64, true, dropping);
  if (card.has_wgmma()) catalog.push_back({counter_variant(), true});
  catalog.push_back({kept_rows_variant(), true});

  add_backward(narrow, 64, true, planned);
  add_backward(kHalf, 128, true, plain);
  add_backward(narrow, 64, true, packed);
  if (card.has_wgmma()) {  // these have no register to spare
    add_backward(narrow, 128, true, plain);
    add_backward(narrow, 128, true, planned);
    add_backward(narrow, 128, true, packed);
  }
  add_backward(narrow, 32, false, dropping);
  add_backward(narrow, 96, false, everything);
  add_backward(narrow, 192, card.has_wgmma(), latent);
  add_backward(narrow, 192, false, [&](AttentionProblem& problem) {
    latent(problem);
    planned(problem);
    packed(problem);
    biased(problem);
  });
  add_backward(narrow, 512, false, plain);
  add_backward(kFloat, 256, false, packed);

  for (const int keys : {128, 127}) catalog.push_back({plan_variant({dense(kNone), keys, {}}), true});
  catalog.push_back({plan_variant({dense(kNone), 128, {}, reinterpret_cast<int*>(present)}), true});
}

void add_norms(Catalog& catalog, const Card& card, Dtype narrow) {
  const auto add = [&](Dtype x, Dtype residual, Dtype gain, int width, bool centered, bool hot, Dropout dropout = {}) {
    const Rows bias = rows(centered ? gain : kNone), total = rows(residual == kNone ? x : residual);
    catalog.push_back({norm_variant({rows(x), rows(residual), rows(gain), bias, total, total, 1, width, 0.f, centered,
                                     0.f, dropout, rows(dropout.is_on() ? x : kNone)},
                                    card),
                       hot});
  };
  add(narrow, narrow, narrow, 768, true, true);
  add(narrow, kNone, narrow, 8192, true, true);
  add(kHalf, kNone, kFloat, 128, false, true);
  add(narrow, narrow, narrow, 16384, false, true);
  add(kFloat, kFloat, kFloat, 384, true, true);
  add(narrow, kFloat, kFloat, 768, true, true, some_dropout());
  add(Dtype::kBFloat16, kFloat, kFloat, 100001, true, false);
  for (const Dtype table : {narrow, kFloat}) {
    NormProblem modulated = {rows(narrow), rows(narrow), rows(table), rows(table), rows(narrow), rows(narrow), 1,
                             3072,         0.f,          true};
    modulated.gate = rows(table);
    modulated.of_gate = {1, 2};
    catalog.push_back({norm_variant(modulated, card), true});
    NormProblem rotated = {rows(narrow), {}, rows(narrow), {}, rows(narrow), rows(narrow), 1, 1536};
    rotated.rotation = {rows(table), rows(table)};
    catalog.push_back({norm_variant(rotated, card), true});
  }
}

void add_row_backwards(Catalog& catalog, Dtype narrow) {
  const auto add_norm = [&](Dtype total, int width, bool centered, Dropout dropout, bool hot) {
    const Rows own = rows(total);
    const ColumnSums sums = {{own, rows(centered ? total : kNone)}, width};
    const bool as_in_bert = dropout.is_on();  // under autocast
    const Rows d_residual = rows(as_in_bert ? total : kNone), d_total = rows(as_in_bert ? kNone : total);
    catalog.push_back({norm_backward_variant({own, own, own, d_total, rows(narrow), d_residual, sums, 1, 0.f, centered,
                                              0.f, dropout, rows(as_in_bert ? narrow : kNone)}),
                       hot});
  };
  add_norm(kFloat, 768, true, some_dropout(), true);
  add_norm(narrow, 2048, false, {}, true);
  add_norm(narrow, 8192, true, {}, true);
  add_norm(kFloat, 100001, true, {}, false);
  const Rows own = rows(narrow);
  catalog.push_back(
      {norm_backward_variant({own, own, own, own, own, own, {{}, 3072}, 1, 0.f, true, 0.f, {}, {}, own, {1, 2}}),
       true});

  const auto add_activation = [&](Dtype dtype, Activation activation, bool gated) {
    const Rows own = rows(dtype), up = rows(gated ? dtype : kNone);
    const ColumnSums sums = {{rows(gated ? kNone : dtype)}, 4096};
    catalog.push_back({activation_backward_variant({own, own, up, own, up, sums, 1, activation}), true});
  };
  add_activation(narrow, Activation::kGelu, false);
  add_activation(narrow, Activation::kSilu, true);
  add_activation(narrow, Activation::kNone, false);
  add_activation(kFloat, Activation::kGeluTanh, false);

  catalog.push_back({column_sums_variant(), true});
  for (const Dtype dtype : {narrow, kFloat})
    catalog.push_back({loss_variant({rows(dtype), {}, {}, {}, 1, 0, 50000}), true});
  catalog.push_back({loss_variant({rows(narrow), {}, {}, {}, 1, 0, 50000, false, 1.f, 30.f}), true});
}

void add_rotary(Catalog& catalog, Dtype narrow) {
  const auto add = [&](Dtype dtype, Dtype table, int pairs, bool interleaved, bool per_channel, Dtype gain = kNone,
                       bool cached = false) {
    const RotaryOperand operand = {dense(dtype), dense(dtype), dense(table), dense(table),
                                   {1, 1, 1},    pairs,        rows(gain),   cached};
    catalog.push_back({rotary_variant({{operand, operand}, 128, interleaved, per_channel}), true});
  };
  add(narrow, narrow, 64, false, true);
  add(narrow, narrow, 64, false, true, narrow, true);
  add(kHalf, kFloat, 32, true, false);
  add(kFloat, kFloat, 7, false, false);
}

void add_linears(Catalog& catalog, const Card& card, Dtype narrow) {
  const auto add = [&](Dtype dtype, int count, int depth, Activation activation, bool gated, bool transposed,
                       bool residual, int siblings = 1, Dtype gain = kNone, Dtype kept = kNone, int columns = 0) {
    const Rows matrix = rows(dtype), up = rows(gated ? dtype : kNone);
    const EpilogueProblem after = {matrix, rows(gated ? kNone : dtype),   up,         rows(residual ? dtype : kNone),
                                   count,  columns ? columns : 4 * depth, activation, rows(kept)};
    const LinearProblem problem = {matrix, matrix, up, transposed, depth, after};
    const LinearGroup group = {{problem, problem, problem}, siblings, rows(gain)};
    catalog.push_back({takes_linear(group, card) ? linear_variant(group, card) : epilogue_variant(after), true});
  };
  add(narrow, 16384, 768, Activation::kGelu, false, false, false);
  add(narrow, 8192, 768, Activation::kSilu, true, false, false);
  add(narrow, 8192, 4096, Activation::kGelu, false, false, false);
  add(kHalf, 16384, 768, Activation::kGeluTanh, false, true, false);
  add(narrow, 8192, 4096, Activation::kSilu, true, false, false);
  add(narrow, 8192, 4096, Activation::kGelu, false, false, true);
  add(narrow, 16384, 768, Activation::kNone, false, false, false, 3);
  add(narrow, 8192, 4096, Activation::kNone, false, false, false, 3);
  add(narrow, 16384, 768, Activation::kGelu, false, false, false, 1, kNone, narrow);
  add(narrow, 8192, 4096, Activation::kSilu, true, false, false, 1, kNone, narrow);
  add(narrow, 16384, 768, Activation::kNone, false, false, true);
  add(kHalf, 32, 768, Activation::kReluSquared, false, false, true);
  add(narrow, 128, 768, Activation::kSilu, true, false, false);
  add(narrow, 16384, 768, Activation::kSilu, true, false, false, 1, kNone, narrow);
  add(narrow, 512, 768, Activation::kGelu, false, false, false);
  add(narrow, 300, 768, Activation::kSilu, true, false, false);
  add(narrow, 1000, 768, Activation::kGelu, false, false, true);
  add(narrow, 65, 3072, Activation::kNone, false, false, true, 1, kNone, kNone, 768);
  add(narrow, 65, 3072, Activation::kGelu, false, true, false, 1, kNone, narrow, 768);
  add(narrow, 16, 768, Activation::kNone, false, false, true);
  add(narrow, 16, 768, Activation::kSilu, true, false, false);
  add(narrow, 1, 2048, Activation::kNone, false, false, false, 3, narrow);
  add(narrow, 1, 2048, Activation::kSilu, true, false, false, 1, narrow);
  add(narrow, 1, 2048, Activation::kNone, false, true, true);
  add(narrow, 64, 8192, Activation::kNone, false, false, false);
  add(narrow, 100, 768, Activation::kGelu, false, false, false);
  add(narrow, 4, 4096, Activation::kSilu, true, false, false, 1, narrow);
  add(kFloat, 128, 768, Activation::kGelu, false, false, true);
  add(kFloat, 128, 768, Activation::kSilu, true, false, false);
  add(kFloat, 1, 768, Activation::kGelu, false, false, true);
  add(kFloat, 4096, 768, Activation::kGelu, false, false, true);
  add(kFloat, 4096, 768, Activation::kNone, false, false, false, 3);
  add(kFloat, 4096, 768, Activation::kSilu, true, true, false, 1, kNone, kFloat);

  const auto add_rotating = [&](int count, int head_dim, const void* gain, Dtype input_gain = kNone,
                                bool interleaved = false) {
    const Rows matrix = rows(narrow);
    const LinearProblem problem = {matrix, matrix, {}, false, 1024, {matrix, matrix, {}, {}, count, 1024}};
    LinearGroup group = {{problem, problem, problem}, kMaxSiblings, rows(input_gain)};
    group.rotation = {head_dim, count, nullptr, nullptr, 0, 0, {gain, gain}, 0.f, 0.f, interleaved};
    if (takes_linear(group, card)) catalog.push_back({linear_variant(group, card), true});
  };
  add_rotating(16384, 64, nullptr);
  add_rotating(16384, 128, &card);
  add_rotating(512, 128, &card);
  add_rotating(1000, 64, nullptr);
  add_rotating(16384, 128, &card, kNone, true);
  add_rotating(100, 64, nullptr, kNone, true);
  add_rotating(100, 64, &card);
  add_rotating(64, 64, &card);
  add_rotating(16, 64, nullptr);
  add_rotating(1, 128, &card, narrow);
}

// Adapters, and the sums and the activation of a backward pass.
void add_terms(Catalog& catalog, const Card& card, Dtype narrow) {
  const auto group_of = [&](int count, int siblings, bool gated, Dtype low, bool transposed, Dtype kept = kNone) {
    const Rows matrix = rows(narrow), up = rows(gated ? narrow : kNone);
    const Activation activation = gated ? Activation::kSilu : Activation::kNone;
    const LinearProblem problem = {matrix,     matrix, up,
                                   transposed, 2048,   {matrix, {}, up, {}, count, 8192, activation, rows(kept)}};
    LinearGroup group = {{problem, problem, problem}, siblings};
    group.terms[0] = {rows(low), rows(low), 16};
    group.term_count = low != kNone;
    return group;
  };
  const auto add = [&](const LinearGroup& group) {
    if (takes_linear(group, card)) catalog.push_back({linear_variant(group, card), true});
  };
  for (const int count : {1, 100, 8192}) {
    const Dtype low = count == 1 ? kFloat : narrow;
    add(group_of(count, 1, true, low, false, count == 1 ? kNone : narrow));
    add(group_of(count, 1, false, low, count > 1));
    LinearGroup rotated = group_of(count, kMaxSiblings, false, low, false);
    rotated.rotation = {64, count};
    add(rotated);
  }
  for (const Dtype other : {narrow, kNone}) {
    for (const int count : {100, 700, 8192}) {
      LinearGroup group = group_of(count, 1, false, other, true);
      group.backward = {rows(narrow), rows(other), rows(other), other == kNone ? Activation::kGelu : Activation::kSilu};
      add(group);
    }
  }
  catalog.push_back({low_rank_variant({rows(narrow), rows(narrow), 0.f, 0.f, 1, 2048, {{rows(kFloat)}}}), true});
  catalog.push_back({low_rank_variant({rows(narrow), {}, 0.f, 0.f, 1, 7, {{rows(narrow)}}}), true});
}

void add_quantised(Catalog& catalog, const Card& card, Dtype narrow) {
  constexpr Dtype kInt8 = Dtype::kInt8, kFloat8 = Dtype::kFloat8;
  const auto add = [&](Dtype x, Dtype weight, int count, bool gated, Dtype gain, int head_dim, bool fast_sums) {
    const EpilogueProblem after = {
        rows(narrow), rows(gated ? kNone : narrow), {}, {}, count, 2048, gated ? Activation::kSilu : Activation::kNone};
    const LinearProblem problem = {rows(x),      rows(weight), rows(gated ? weight : kNone),
                                   false,        4096,         after,
                                   rows(kFloat), rows(kFloat), rows(kFloat)};
    LinearGroup group = {{problem, problem, problem}, head_dim > 0 ? kMaxSiblings : 1, rows(gain)};
    group.rotation = {head_dim, count};
    group.allows_fast_sums = fast_sums;
    if (takes_linear(group, card)) catalog.push_back({linear_variant(group, card), true});
  };
  add(narrow, kInt8, 1, true, narrow, 0, false);
  add(narrow, kInt8, 1, false, narrow, 128, false);
  add(narrow, kFloat8, 16, true, kNone, 0, false);
  add(narrow, kFloat8, 1, false, kNone, 0, false);
  add(narrow, kInt8, 64, true, kNone, 0, false);
  for (const bool fast_sums : {true, false}) {
    add(kFloat8, kFloat8, 8192, true, kNone, 0, fast_sums);
    add(kFloat8, kFloat8, 8192, false, kNone, 0, fast_sums);
    add(kFloat8, kFloat8, 8192, false, kNone, 64, fast_sums);
    add(kFloat8, kFloat8, 100, false, kNone, 0, fast_sums);
  }
  catalog.push_back({widen_variant({rows(kInt8), rows(kFloat), rows(narrow), 1, 4096}), true});
  catalog.push_back({widen_variant({rows(kFloat8), rows(kFloat), rows(kFloat), 1, 7}), true});
  NormProblem norm = {rows(narrow), rows(narrow), rows(narrow), {}, rows(narrow), rows(narrow), 1, 2048};
  norm.rounded.values = rows(kFloat8);
  if (card.has_wgmma()) catalog.push_back({norm_variant(norm, card), true});
}

void add_experts(Catalog& catalog, const Card& card, Dtype narrow) {
  const Gate none = {Activation::kNone, false, false, INFINITY}, usual = {Activation::kSilu, true, false, INFINITY};
  const Gate clamped = {Activation::kGeluSigmoid, true, true, 7.f, 1.f};
  // The clamped gate comes with transposed weights and biases, as in gpt-oss.
  const auto add = [&](Dtype dtype, int tokens, int depth, const Gate& gate, Dtype weight, Dtype kept, bool hot) {
    const bool is_other = gate.interleaved || depth == 2880;
    const Strided matrices = {nullptr, {0, 0, is_other ? 1 : 0, is_other ? 0 : 1}, weight};
    const PairRows operand = {rows(dtype), depth};
    const GroupedProduct problem = {{nullptr, true, tokens, 8, 128},
                                    operand,
                                    operand,
                                    matrices,
                                    rows(is_other ? dtype : kNone),
                                    2048,
                                    gate,
                                    rows(dtype),
                                    rows(kept)};
    if (experts_obstacle(dtype, card) == nullptr) catalog.push_back({grouped_variant(problem, card), hot});
  };
  for (const int tokens : {1, 8192}) {
    add(narrow, tokens, 2048, usual, narrow, kNone, true);
    add(narrow, tokens, 768, none, narrow, kNone, true);
    add(narrow, tokens, 2880, clamped, narrow, kNone, true);
    add(kFloat, tokens, 2880, clamped, kFloat, kFloat, false);
  }
  add(narrow, 8192, 2880, none, narrow, kNone, true);
  add(kHalf, 8192, 2048, usual, kHalf, kHalf, true);
  add(narrow, 8192, 2048, none, kNone, kNone, true);
  add(kFloat, 8192, 2048, none, kNone, kNone, false);
  add(narrow, 8192, 77, usual, narrow, kNone, false);

  catalog.push_back({sort_variant(), true});
  catalog.push_back({expert_sum_variant({{}, rows(narrow), rows(kFloat), rows(narrow), 2048}), true});
  catalog.push_back({choice_variant({rows(narrow), rows(narrow), nullptr, 1, 128}), true});
  for (const Gate& gate : {usual, clamped}) {
    const Rows own = rows(narrow);
    catalog.push_back({gate_backward_variant({{}, own, own, own, own, own, nullptr, 768, gate}), true});
  }
}

}  // namespace

std::vector<CatalogEntry> catalog(const Card& card) {
  const Dtype narrow = card.arch >= 80 ? Dtype::kBFloat16 : kHalf;
  Catalog entries;
  add_attention(entries, card, narrow);
  add_norms(entries, card, narrow);
  add_row_backwards(entries, narrow);
  add_rotary(entries, narrow);
  add_linears(entries, card, narrow);
  add_terms(entries, card, narrow);
  add_quantised(entries, card, narrow);
  add_experts(entries, card, narrow);
  return entries;
}

}  // namespace fusedops::cuda
