// Flash attention for every card from Turing on that lacks wgmma, for fp32, and for short sequences. A block takes one
// tile of queries.
//
// K and V have one buffer each. After the first of both, V streams in under the product with K, and the next K under
// the softmax and the product with V.
#pragma once

#include "attention/place.cuh"
#include "attention/products.cuh"
#include "attention/softmax.cuh"
#include "ptx/launch.cuh"

namespace fusedops {

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    fusedops_attention_ampere(const __grid_constant__ AttentionParams params) {
  wait_for_previous_kernel();
  const AttentionProblem& problem = params.problem;
  const WorkTile work = work_tile(params, blockIdx.x);
  if (work.is_spare()) return;

  const Sequence& sequence = work.sequence;
  const int kv_head = kv_head_of(problem, work.head);
  const int value_dim = Config::kEqualDims ? problem.head_dim : problem.value_dim;
  const TokenTile<Config::kTileQ, Config::kHeadDim> q = {shared_address(dynamic_shared)};
  const TokenTile<Config::kTileK, Config::kHeadDim> k = {q.base + q.kBytes};
  const TokenTile<Config::kTileK, Config::kValueDim> v = {k.base + k.kBytes};
  const auto stream_keys_in = [&](auto tile, const Strided& tensor, int channels, KeyTile keys) {
    constexpr int kSize = size_of(Config::kType);
    const int count = sequence.keys - keys.first_key();
    const auto place = [&](int row) {
      return key_value_place(problem, sequence, work.sample, kv_head, keys.first_key() + row);
    };
    const auto source = [&](int row) {
      return static_cast<const char*>(tensor.data) + place(row).offset_in(tensor) * kSize;
    };
    if constexpr (kPaged && Config::kPageRows < Config::kTileK) {
      tile.template gather<Config::kThreads>(source, count, channels * kSize);
    } else {
      stream_in(tile, tensor, place(0), count, channels);
    }
  };
  const auto first_query = [&](int block) {
    return work.first_query + (int(threadIdx.x / kWarpSize) * kBlocks + block) * kFragmentRows;
  };

  VisibleKeyTiles tiles(problem, work);
  KeyTile keys = tiles.next(problem);
  if (keys.exists()) {
    stream_in(q, problem.q, work.query_place(), sequence.queries - work.first_query, problem.head_dim);
    stream_keys_in(k, problem.k, problem.head_dim, keys);
    stream_keys_in(v, problem.v, value_dim, keys);
  }

  OnlineSoftmax softmax[kBlocks];
#pragma unroll
  for (OnlineSoftmax& each : softmax) each.start_from(problem, Sink::of(problem, work.sample, work.head));
  Output output[kBlocks] = {};
  for (bool first = true; keys.exists(); first = false) {
    ScoreRules rules[kBlocks];
    ScoreRules::Bits plan_bits[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      rules[block] = ScoreRules(work, first_query(block));
      plan_bits[block] = rules[block].load_plan_bits(problem, keys);
    }

    wait_for_copies();  // K has landed, and nobody still reads V
    if (!first) stream_keys_in(v, problem.v, value_dim, keys);
    Scores scores[kBlocks];
    Products<Config::kType>::score(scores, q, k);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) rules[block].apply(problem, scores[block], keys, plan_bits[block]);

    const KeyTile scored = keys;
    keys = tiles.next(problem);
    wait_for_copies();  // V has landed, and nobody still reads K
    if (keys.exists()) stream_keys_in(k, problem.k, problem.head_dim, keys);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      softmax[block].absorb(problem, scores[block]);
      ScoreRules::drop(scores[block], rules[block].kept(problem.dropout, scored));
      softmax[block].rescale(output[block]);
    }
    Products<Config::kType>::weigh(output, scores, v);
  }

#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    softmax[block].finish(problem, work, first_query(block), output[block]);
    store_rows(problem.out, work, first_query(block), value_dim, output[block]);
  }
}

}  // namespace fusedops
