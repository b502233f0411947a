// Flash attention for Hopper. Each block stays on its SM and works through many tiles of queries.
//
// One producer warp chooses the work, finds the visible key tiles and streams Q, K and V in with TMA. What it decided
// travels through the same stages as the data. Each consumer warpgroup owns 64 queries.
#pragma once

#include "attention/boxes.cuh"
#include "attention/place.cuh"
#include "attention/softmax.cuh"
#include "ptx/launch.cuh"
#include "tiles/pipeline.cuh"

namespace fusedops {

constexpr int kConsumers = Config::kTileQ / kWgmmaRows;
constexpr int kQueryBoxBytes = Config::kTileQ * kBoxRowBytes, kKeyBoxBytes = Config::kTileK * kBoxRowBytes;
constexpr int kQueryStages = Config::kQueryStages, kKeyStages = Config::kKeyStages;

// A tile of keys comes in runs that each lie within a page. One warp cannot start that many copies in time, so several
// producer warps walk the same work and share the runs out. The first does all the rest.
constexpr int kRunKeys = kPaged ? Config::kPageRows : Config::kTileK, kRuns = Config::kTileK / kRunKeys;
constexpr int kProducers = lesser(kRuns, kWarpgroupSize / kWarpSize), kOwnRuns = kRuns / kProducers;

struct Shared {
  unsigned char q[kQueryStages][kBoxes * kQueryBoxBytes];
  unsigned char k[kKeyStages][kBoxes * kKeyBoxBytes];
  unsigned char v[kKeyStages][kValueBoxes * kKeyBoxBytes];
  unsigned char staging[Config::kTileQ / kFragmentRows][Staging::kBytes];
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kKeyStages> k_pipeline, v_pipeline;
  Assignment assignments[kQueryStages];
  KeyTile key_tiles[kKeyStages];
  int claims[2];
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

// Whether a piece's first scores are issued with the last product of the piece before. Its queries must be there by
// then.
constexpr bool kBridges = kQueryStages > 1;

class Producer {
 public:
  FUSEDOPS_INLINE Producer(const HopperAttentionParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(kProducers > 1 ? warp : 0) {}

  FUSEDOPS_INLINE void run() {
    take_work(
        params_.common, [this](const WorkTile& work) { feed(work); }, [this](int* counter) { return claim(counter); });
    send_owed_values();
    send_queries({Assignment::kStop});
  }

 private:
  FUSEDOPS_INLINE int claim(int* counter) {
    if constexpr (kProducers == 1) return claim_work(counter);
    constexpr int kBarrier = Turns<kConsumers>::kFirstFreeBarrier + kConsumers;
    int& slot = shared_.claims[claim_at_ ^= 1];
    if (threadIdx.x == 0) slot = atomicAdd(counter, 1);
    named_sync(kBarrier, kProducers * kWarpSize);
    return uniform(slot);
  }

  // K runs one tile ahead of V, as the consumers use them, and does so from one piece of work into the next.
  FUSEDOPS_INLINE void feed(const WorkTile& work) {
    const AttentionProblem& problem = params_.common.problem;
    const int kv_head = kv_head_of(problem, work.head);
    VisibleKeyTiles tiles(problem, work);
    KeyTile keys = tiles.next(problem);
    if (!keys.exists()) send_owed_values();
    send_queries({keys.exists() ? Assignment::kAttend : Assignment::kNoKeys, work});
    while (keys.exists()) {
      const KeyTile following = tiles.next(problem);
      const int first_key = keys.first_key() + (warp_ * kOwnRuns + lane_index() % kOwnRuns) * kRunKeys;
      const Place place = key_value_place(problem, work.sequence, work.sample, kv_head, first_key);
      send_keys(place, {following.exists() ? keys.word : keys.word | KeyTile::kLast});
      send_owed_values();
      owed_ = place;
      keys = following;
    }
    if constexpr (!kBridges) send_owed_values();
  }

  FUSEDOPS_INLINE void send_queries(const Assignment& assignment) {
    if (warp_ > 0) return;
    shared_.q_pipeline.wait_until_empty(q_at_);
    if (lane_index() == 0) {
      const WorkTile& work = assignment.work;
      const bool attends = assignment.kind == Assignment::kAttend;
      shared_.assignments[q_at_.stage()] = assignment;
      Barrier& done = shared_.q_pipeline.expect(q_at_, attends ? sizeof(shared_.q[0]) : 0);
      if (attends) load_boxes<kQueryBoxBytes>(shared_.q[q_at_.stage()], params_.q, done, work.query_place());
    }
    __syncwarp();
    q_at_.advance();
  }

  FUSEDOPS_INLINE void send_keys(Place place, KeyTile keys) {
    shared_.k_pipeline.wait_until_empty(k_at_);
    if (threadIdx.x == 0) {
      shared_.key_tiles[k_at_.stage()] = keys;
      shared_.k_pipeline.expect(k_at_, sizeof(shared_.k[0]));
    }
    load_runs<kBoxes>(shared_.k[k_at_.stage()], params_.k, shared_.k_pipeline.full(k_at_), place);
    k_at_.advance();
  }

  FUSEDOPS_INLINE void send_owed_values() {
    if (owed_.token < 0) return;
    shared_.v_pipeline.wait_until_empty(v_at_);
    if (threadIdx.x == 0) shared_.v_pipeline.expect(v_at_, sizeof(shared_.v[0]));
    load_runs<kValueBoxes>(shared_.v[v_at_.stage()], params_.v, shared_.v_pipeline.full(v_at_), owed_);
    v_at_.advance();
    owed_.token = -1;
  }

  // Lane i holds the place of this warp's run i.
  template <int kCount>
  FUSEDOPS_INLINE void load_runs(unsigned char* tile, const TensorMap& map, Barrier& done, Place own) const {
    tile += warp_ * kOwnRuns * kRunKeys * kBoxRowBytes;
    __syncwarp();
#pragma unroll
    for (int run = 0; run < kOwnRuns; ++run) {
      const auto of_run = [run](int value) { return kPaged ? __shfl_sync(kAllLanes, value, run) : value; };
      const Place place = {of_run(own.token), own.head, of_run(own.sample)};
      if (elect_one()) load_boxes<kKeyBoxBytes, kCount>(tile + run * kRunKeys * kBoxRowBytes, map, done, place);
    }
    __syncwarp();
  }

  Place owed_ = {-1};  // of the values that go with the last keys sent
  const HopperAttentionParams& params_;
  Shared& shared_;
  const int warp_;
  int claim_at_ = 0;
  Cursor<kQueryStages> q_at_;
  Cursor<kKeyStages> k_at_, v_at_;
};

class Consumer {
 public:
  FUSEDOPS_INLINE Consumer(const AttentionProblem& problem, Shared& shared, int index)
      : problem_(problem), shared_(shared), index_(index), turns_(index) {}

  FUSEDOPS_INLINE void run() {
    for (Assignment next = wait_for_assignment(); next.kind != Assignment::kStop;) {
      if (has_products(next)) {
        attend(next);
      } else {
        stand_by(next);
        next = wait_for_assignment();
      }
    }
  }

 private:
  FUSEDOPS_INLINE Assignment wait_for_assignment() {
    shared_.q_pipeline.wait_until_full(q_at_);
    Assignment assignment = read_notice(shared_.assignments[q_at_.stage()]);
    if constexpr (!Config::kPacked) assignment.work.sequence = problem_.whole();  // constants, which take no registers
    return assignment;
  }

  FUSEDOPS_INLINE bool has_products(const Assignment& assignment) const {
    const WorkTile& work = assignment.work;
    return assignment.kind == Assignment::kAttend && work.first_query + index_ * kWgmmaRows < work.sequence.queries;
  }

  FUSEDOPS_INLINE int warp_query(const WorkTile& work) const {
    return uniform(work.first_query + index_ * kWgmmaRows + threadIdx.x % kWarpgroupSize / kWarpSize * kFragmentRows);
  }

  // The product for one tile's scores is issued together with the product of the previous tile's weights and values,
  // so that the tensor cores have work while the softmax runs. Works on until `next` has nothing for this warpgroup.
  FUSEDOPS_INLINE void attend(Assignment& next) {
    Scores scores;
    Weights weights;
    Output output;

    KeyTile keys = wait_for_keys();
    if constexpr (kBridges) turns_.take();
    start_scores(scores);
    if constexpr (kBridges) turns_.pass();
    ScoreRules::Bits plan_bits = ScoreRules(next.work, warp_query(next.work)).load_plan_bits(problem_, keys);
    Sink sink = Sink::of(problem_, next.work.sample, next.work.head);
    wgmma_wait<0>();
    for (;;) {
      const WorkTile work = next.work;
      const int first_query = warp_query(work);
      const ScoreRules rules(work, first_query);
      OnlineSoftmax softmax;
      softmax.start_from(problem_, sink);
      finish_scores(scores, keys);
      rules.apply(problem_, scores, keys, plan_bits);
      softmax.absorb(problem_, scores);
      pack_fragment<Config::kType>(weights, scores);
      rules.drop(weights, rules.kept(problem_.dropout, keys));
      if constexpr (Config::kPacked) clear_foreign_values(work.sequence.keys - keys.first_key());
      fill(output, 0.f);

      while (!keys.is_last()) {
        keys = wait_for_keys();
        plan_bits = rules.load_plan_bits(problem_, keys);
        shared_.v_pipeline.wait_until_full(v_at_);
        turns_.take();
        start_scores(scores);
        start_output(output, weights);
        turns_.pass();

        const ScoreRules::Bits kept = rules.kept(problem_.dropout, keys);
        wgmma_wait<1>();
        finish_scores(scores, keys);
        rules.apply(problem_, scores, keys, plan_bits);
        softmax.absorb(problem_, scores);

        wgmma_wait<0>();
        finish_output(output, weights);
        softmax.rescale(output);
        pack_fragment<Config::kType>(weights, scores);
        rules.drop(weights, kept);
      }

      if constexpr (kBridges) next = wait_for_assignment();
      shared_.v_pipeline.wait_until_full(v_at_);
      if (!kBridges || !has_products(next)) {
        start_output(output, weights);
        wgmma_wait<0>();
        finish_output(output, weights);
        store(softmax, work, first_query, output);
        if constexpr (!kBridges) next = wait_for_assignment();
        return;
      }

      keys = wait_for_keys();
      plan_bits = ScoreRules(next.work, warp_query(next.work)).load_plan_bits(problem_, keys);
      sink = Sink::of(problem_, next.work.sample, next.work.head);
      turns_.take();
      start_output(output, weights);
      start_scores(scores);
      turns_.pass();
      wgmma_wait<1>();
      finish_output(output, weights);
      store(softmax, work, first_query, output);
      wgmma_wait<0>();
    }
  }

  // Without keys, or with all its queries past the end, a warpgroup only keeps the stages and the turns moving.
  FUSEDOPS_INLINE void stand_by(const Assignment& assignment) {
    shared_.q_pipeline.release(q_at_);
    q_at_.advance();
    if (assignment.kind == Assignment::kNoKeys) {
      Output nothing = {};
      OnlineSoftmax softmax;
      softmax.start_from(problem_, Sink::of(problem_, assignment.work.sample, assignment.work.head));
      return store(softmax, assignment.work, warp_query(assignment.work), nothing);
    }
    for (bool first = true, last = false; !last; first = false) {
      last = wait_for_keys().is_last();
      if (kBridges || !first) {
        turns_.take();
        turns_.pass();
      }
      shared_.k_pipeline.release(k_at_);
      k_at_.advance();
      shared_.v_pipeline.wait_until_full(v_at_);
      shared_.v_pipeline.release(v_at_);
      v_at_.advance();
    }
  }

  FUSEDOPS_INLINE KeyTile wait_for_keys() {
    shared_.k_pipeline.wait_until_full(k_at_);
    return read_notice(shared_.key_tiles[k_at_.stage()]);
  }

  FUSEDOPS_INLINE void start_scores(Scores& scores) {
    start_over_channels<kQueryBoxBytes, kKeyBoxBytes>(
        scores, shared_address(shared_.q[q_at_.stage()]) + index_ * kWgmmaRows * kBoxRowBytes,
        shared_address(shared_.k[k_at_.stage()]));
  }

  FUSEDOPS_INLINE void finish_scores(Scores& scores, KeyTile keys) {
    pin(scores);
    shared_.k_pipeline.release(k_at_);
    k_at_.advance();
    if (!keys.is_last()) return;
    shared_.q_pipeline.release(q_at_);
    q_at_.advance();
  }

  FUSEDOPS_INLINE void start_output(Output& output, Weights& weights) {
    start_over_tokens(output, weights, shared_address(shared_.v[v_at_.stage()]));
  }

  FUSEDOPS_INLINE void finish_output(Output& output, Weights& weights) {
    pin(output);
    pin(weights);
    shared_.v_pipeline.release(v_at_);
    v_at_.advance();
  }

  FUSEDOPS_INLINE void store(const OnlineSoftmax& softmax, const WorkTile& work, int first_query, Output& output) {
    const Staging staging = {shared_address(shared_.staging[(first_query - work.first_query) / kFragmentRows])};
    softmax.finish(problem_, work, first_query, output);
    store_staged(problem_.out, work, first_query, problem_.value_dim, output, staging);
  }

  FUSEDOPS_INLINE void clear_foreign_values(int own_rows) {
    if (own_rows >= Config::kTileK) return;
    shared_.v_pipeline.wait_until_full(v_at_);
    clear_rows<kKeyBoxBytes, kValueBoxes>(shared_.v[v_at_.stage()], own_rows);
    fence_async_reads();
    named_sync(Turns<kConsumers>::kFirstFreeBarrier + index_, kWarpgroupSize);
  }

  const AttentionProblem& problem_;
  Shared& shared_;
  const int index_;
  Turns<kConsumers> turns_;
  Cursor<kQueryStages> q_at_;
  Cursor<kKeyStages> k_at_, v_at_;
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    fusedops_attention_hopper(const __grid_constant__ HopperAttentionParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) {
    constexpr int kReadingWarps = kConsumers * kWarpgroupSize / kWarpSize;
    shared.q_pipeline.init(kReadingWarps);
    shared.k_pipeline.init(kReadingWarps);
    shared.v_pipeline.init(kReadingWarps);
    fence_barrier_init();
    prefetch_map(params.q);
    prefetch_map(params.k);
    prefetch_map(params.v);
  }
  __syncthreads();
  wait_for_previous_kernel();

  // The producer hands most of its registers to the consumers, unless a lone one has enough.
  const int warpgroup = uniform(threadIdx.x / kWarpgroupSize);
  if (warpgroup == 0) {
    if constexpr (kConsumers > 1) shrink_registers<kConsumers == 3 ? 32 : 40>();
    const int warp = uniform(threadIdx.x / kWarpSize);
    if (warp < kProducers) Producer(params, shared, warp).run();
  } else {
    if constexpr (kConsumers > 1) grow_registers<kConsumers == 3 ? 160 : 232>();
    Consumer(params.common.problem, shared, warpgroup - 1).run();
  }
}

}  // namespace fusedops
