// Flash attention for every card from Turing on that lacks wgmma, for fp32, and for short sequences. A block takes one
// tile of queries.
//
// K and V have one buffer each. After the first of both, V streams in under the product with K, and the next K under
// the softmax and the product with V.
#pragma once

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
  const QueryTile q = {shared_address(dynamic_shared)};
  const KeyValueTile k = {q.base + QueryTile::kBytes}, v = {k.base + KeyValueTile::kBytes};
  const auto stream_keys_in = [&](KeyValueTile tile, const Strided& tensor, KeyTile keys) {
    stream_in(tile, tensor, key_value_place(work.sample, kv_head, sequence.first_key, keys.first_key()),
              sequence.keys - keys.first_key(), problem.head_dim);
  };
  const auto first_query = [&](int block) {
    return work.first_query + (int(threadIdx.x / kWarpSize) * kBlocks + block) * kFragmentRows;
  };

  VisibleKeyTiles tiles(problem, work);
  KeyTile keys = tiles.next(problem);
  if (keys.exists()) {
    stream_in(q, problem.q, work.query_place(), sequence.queries - work.first_query, problem.head_dim);
    stream_keys_in(k, problem.k, keys);
    stream_keys_in(v, problem.v, keys);
  }

  OnlineSoftmax softmax[kBlocks];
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
    if (!first) stream_keys_in(v, problem.v, keys);
    Scores scores[kBlocks];
    Products<Config::kType>::score(scores, q, k);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) rules[block].apply(problem, scores[block], keys, plan_bits[block]);

    const KeyTile scored = keys;
    keys = tiles.next(problem);
    wait_for_copies();  // V has landed, and nobody still reads K
    if (keys.exists()) stream_keys_in(k, problem.k, keys);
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
    store_rows(problem.out, work, first_query(block), problem.head_dim, output[block]);
  }
}

}  // namespace fusedops
