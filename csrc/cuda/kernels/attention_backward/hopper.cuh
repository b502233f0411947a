// Attention's backward for Hopper, on the transposed problem. A persistent block owns 128 keys at a time, 64 for each
// consumer warpgroup, and keeps their dk and dv in registers while a producer warp streams q and d_out past them.
//
// dq is a product over all 128 keys, so the scores' gradient passes through shared memory. A step multiplies the
// previous step's, which lets the two warpgroups drift apart: one's exponentials then run under the other's products.
// Each result is added to sums in global memory. A head of 192 has three pieces of dq, and the warpgroups take turns at
// the third.
#pragma once

#include "attention/boxes.cuh"
#include "attention_backward/sums.cuh"
#include "attention_backward/weights.cuh"
#include "ptx/launch.cuh"
#include "tiles/pipeline.cuh"

namespace fusedops {

constexpr int kConsumers = 2, kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
constexpr int kKeys = Config::kTileQ, kQueries = Config::kTileK;
constexpr int kKeyBoxBytes = kKeys * kBoxRowBytes, kQueryBoxBytes = kQueries * kBoxRowBytes;
constexpr int kKeyStages = Config::kKeyStages, kQueryStages = 2, kGradientStages = 2;
constexpr int kFields = Config::kScalesFirst ? QueryTerms::kFields : QueryTerms::kLargest;
static_assert(kKeys == kConsumers * kWgmmaRows && kQueries * Config::kHeadDim == kDqSlotFloats);
constexpr bool kIsWide = kDqPieces > kConsumers;
static_assert(kGradientStages == kConsumers);
// A wide head has registers for one copy of the weights, which the scores' gradient overwrites when dv is done.
static_assert(!kIsWide || !(Config::kDropout || ScoreHook::kHasSlopes));

using KeyGradient = Fragment<Config::kHeadDim>;

constexpr int kNoSlot = -1;

struct Notice {
  Step step;
  int slot;
  u32 keys;  // their address, without which the compiler would hold all their descriptors in registers all along
};

struct Shared {
  unsigned char keys[kKeyStages][(kBoxes + kValueBoxes) * kKeyBoxBytes];            // k and v
  unsigned char queries[kQueryStages][(kBoxes + kValueBoxes) * kQueryBoxBytes];     // q and d_out
  unsigned char gradients[kGradientStages][kQueries / kBoxColumns * kKeyBoxBytes];  // a row for each key
  float dq[kConsumerWarps][kDqWarpFloats];
  float terms[kQueryStages][kFields][kQueries];
  Pipeline<kKeyStages> key_pipeline;
  Pipeline<kQueryStages> query_pipeline;
  Pipeline<kGradientStages> gradient_pipeline;
  Assignment assignments[kKeyStages];
  Notice notices[kQueryStages];
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

class Producer {
 public:
  FUSEDOPS_INLINE Producer(const HopperBackwardParams& params, Shared& shared) : params_(params), shared_(shared) {}

  FUSEDOPS_INLINE void run() {
    take_work(
        params_.common.common, [this](const WorkTile& work) { feed(work); },
        [](int* counter) { return claim_work(counter); });
    send_keys({Assignment::kStop});
  }

 private:
  // The first queries are loaded before the keys, whose stage becomes free later.
  FUSEDOPS_INLINE void feed(const WorkTile& work) {
    const AttentionProblem& problem = params_.common.common.problem;
    Steps steps(params_.common, work);
    Step current = steps.next(problem, work);
    if (!current.tile.exists()) return send_keys({Assignment::kNoKeys, work});
    const int key_stage = keys_at_.stage();
    for (bool first = true; current.tile.exists(); first = false) {
      const Step following = steps.next(problem, work);
      if (!following.tile.exists()) current.tile.word |= KeyTile::kLast;
      send_queries(work, current, key_stage);
      if (first) send_keys({Assignment::kAttend, work});
      current = following;
    }
  }

  FUSEDOPS_INLINE void send_keys(const Assignment& assignment) {
    shared_.key_pipeline.wait_until_empty(keys_at_);
    if (lane_index() == 0) {
      const WorkTile& work = assignment.work;
      const bool attends = assignment.kind == Assignment::kAttend;
      shared_.assignments[keys_at_.stage()] = assignment;
      Barrier& done = shared_.key_pipeline.expect(keys_at_, attends ? sizeof(shared_.keys[0]) : 0);
      if (attends) load_both<kKeyBoxBytes>(shared_.keys[keys_at_.stage()], params_.own, done, work.query_place());
    }
    __syncwarp();
    keys_at_.advance();
  }

  FUSEDOPS_INLINE void send_queries(const WorkTile& work, Step step, int key_stage) {
    shared_.query_pipeline.wait_until_empty(queries_at_);
    if (lane_index() == 0) {
      const QueryTerms& terms = params_.common.terms;
      const int stage = queries_at_.stage();
      const Index first = first_term(params_.common, work, step);
      shared_.notices[stage] = {step, int(u64(first) / kQueries), shared_address(shared_.keys[key_stage])};
      Barrier& done = shared_.query_pipeline.expect(queries_at_, sizeof(shared_.queries[0]) + sizeof(shared_.terms[0]));
      load_both<kQueryBoxBytes>(shared_.queries[stage], params_.streamed, done,
                                streamed_place(params_.common.common.problem, work, step));
#pragma unroll
      for (int field = 0; field < kFields; ++field) {
        bulk_load(shared_address(shared_.terms[stage][field]), terms.fields + field * terms.queries() + first,
                  sizeof(shared_.terms[0][0]), done);
      }
    }
    __syncwarp();
    queries_at_.advance();
  }

  // TMA pads a narrower head with zeros.
  template <int kBoxBytes>
  FUSEDOPS_INLINE static void load_both(unsigned char* tiles, const TensorMap (&maps)[2], Barrier& done, Place place) {
    load_boxes<kBoxBytes>(tiles, maps[0], done, place);
    load_boxes<kBoxBytes, kValueBoxes>(tiles + kBoxes * kBoxBytes, maps[1], done, place);
  }

  const HopperBackwardParams& params_;
  Shared& shared_;
  Cursor<kKeyStages> keys_at_;
  Cursor<kQueryStages> queries_at_;
};

class Consumer {
 public:
  FUSEDOPS_INLINE Consumer(const BackwardParams& params, Shared& shared, int warp)
      : params_(params), problem_(params.common.problem), shared_(shared), warp_(warp) {}

  FUSEDOPS_INLINE void run() {
    for (;; keys_at_.advance()) {
      shared_.key_pipeline.wait_until_full(keys_at_);
      const Assignment assignment = read_assignment();
      if (assignment.kind == Assignment::kStop) break;
      WorkTile work = work_of(assignment);

      KeyGradient dk = {};
      Output dv = {};
      if (assignment.kind == Assignment::kAttend) attend(work, dk, dv);
      // Holding on to it would leave head 128 too few registers to keep its products in flight.
      if constexpr (kBoxes > 1) work = work_of(read_assignment());
      shared_.key_pipeline.release(keys_at_);
      const int row = work.first_query + warp_ * kFragmentRows;
      store_scaled(params_.results[0], work, row, problem_.head_dim, dk, problem_.scale);
      store_scaled(params_.results[1], work, row, problem_.value_dim, dv,
                   Config::kDropout ? problem_.dropout.scale : 1.f);
    }
    if (lane_index() == 0) tma_wait_for_store_reads<0>();
  }

 private:
  FUSEDOPS_INLINE WorkTile work_of(const Assignment& assignment) const {
    WorkTile work = assignment.work;
    if constexpr (!Config::kPacked) work.sequence = problem_.whole();  // constants, which take no registers
    return work;
  }

  FUSEDOPS_INLINE Assignment read_assignment() const { return read_notice(shared_.assignments[keys_at_.stage()]); }
  FUSEDOPS_INLINE int warpgroup() const { return warp_ / (kWarpgroupSize / kWarpSize); }
  FUSEDOPS_INLINE u32 keys(int i) const { return keys_ + i * kBoxes * kKeyBoxBytes; }
  FUSEDOPS_INLINE u32 queries(int i) const {
    return shared_address(shared_.queries[queries_at_.stage()]) + i * kBoxes * kQueryBoxBytes;
  }

  FUSEDOPS_INLINE void attend(const WorkTile& work, KeyGradient& dk, Output& dv) {
    clear_foreign<kKeyBoxBytes>(shared_.keys[keys_at_.stage()], work.sequence.queries - work.first_query);
    Notice done = {{}, kNoSlot};
    if constexpr (kIsWide) {  // with a first step of its own, the compiler runs out of registers
      do {
        const int owed = done.slot;
        done = take_step<false>(work, dk, dv, 0);
        if (Config::kSumsDq && owed != kNoSlot) add_dq(owed);
      } while (!done.step.tile.is_last());
    } else {
      done = take_step<false>(work, dk, dv, 0);
      while (!done.step.tile.is_last()) done = take_step<Config::kSumsDq>(work, dk, dv, done.slot);
    }
    if constexpr (Config::kSumsDq) add_dq(done.slot);
  }

  template <bool kOwesDq>
  FUSEDOPS_INLINE Notice take_step(const WorkTile& work, KeyGradient& dk, Output& dv, int previous_slot) {
    shared_.query_pipeline.wait_until_full(queries_at_);
    const Notice notice = read_notice(shared_.notices[queries_at_.stage()]);
    keys_ = notice.keys;
    clear_foreign<kQueryBoxBytes>(shared_.queries[queries_at_.stage()],
                                  work.sequence.keys - notice.step.tile.first_key());
    ScoreGradients rules(problem_, work, work.first_query + warp_ * kFragmentRows, notice.step,
                         shared_.terms[queries_at_.stage()][0], kQueries);

    // With 128 queries or a wide head the registers hold one fp32 fragment at a time, so the second starts later.
    constexpr bool kBothAtOnce = kQueries == kWgmmaRows && !kIsWide;
    const int own_rows = warpgroup() * kWgmmaRows * kBoxRowBytes;
    Scores scores, gradients, slopes;
    const auto start_gradients = [&] {
      start_over_channels<kKeyBoxBytes, kQueryBoxBytes, Config::kValueDim>(gradients, keys(1) + own_rows, queries(1));
    };
    start_over_channels<kKeyBoxBytes, kQueryBoxBytes>(scores, keys(0) + own_rows, queries(0));
    if constexpr (kBothAtOnce) start_gradients();
    rules.draw();
    wgmma_wait<kBothAtOnce>();
    pin(scores);

    rules.weigh(scores, slopes);
    Weights weights, d_scores;
    if constexpr (ScoreHook::kHasSlopes) multiply(slopes, scores);
    pack_fragment<Config::kType>(d_scores, ScoreHook::kHasSlopes ? slopes : scores);
    pack_fragment<Config::kType>(weights, scores);
    rules.drop(weights);
    pin(weights);
    if constexpr (!kBothAtOnce) start_gradients();
    start_over_tokens(dv, weights, queries(1));

    wgmma_wait<!kIsWide>();
    pin(gradients);
    if constexpr (kIsWide) pin(weights);
    rules.centre(gradients);
#pragma unroll
    for (int i = 0; i < kQueries / 4; ++i) {
      d_scores[i] =
          multiply_pair<Config::kType>(kIsWide ? weights[i] : d_scores[i], gradients[2 * i], gradients[2 * i + 1]);
    }
    pin(d_scores);

    DqPiece dq;
    if constexpr (kOwesDq) start_dq(dq, warpgroup());
    if constexpr (Config::kSumsDq) share(d_scores);
    start_over_tokens(dk, d_scores, queries(0));
    if constexpr (kOwesDq) {
      wgmma_wait<1>();
      finish_dq(dq, previous_slot, warpgroup(), true);
    }
    wgmma_wait<0>();
    pin(dk);
    pin(dv);
    if constexpr (!kIsWide) pin(weights);
    pin(d_scores);
    shared_.query_pipeline.release_by_lane(queries_at_);
    queries_at_.advance();
    return notice;
  }

  FUSEDOPS_INLINE void share(const Weights& d_scores) {
    shared_.gradient_pipeline.wait_until_empty(written_at_);
    const u32 rows = shared_address(shared_.gradients[written_at_.stage()]) + warp_ * kFragmentRows * kBoxRowBytes;
#pragma unroll
    for (int box = 0; box < kQueries / kBoxColumns; ++box) {
      store_box_rows(rows + box * kKeyBoxBytes, d_scores + box * kBoxColumns / 4);
    }
    shared_.gradient_pipeline.publish(written_at_);
    written_at_.advance();
  }

  // This warpgroup's pieces of the oldest shared gradient, one after the other.
  FUSEDOPS_INLINE void add_dq(int slot) {
    const int last = kIsWide && read_at_.stage() == warpgroup() ? kConsumers : warpgroup();
#pragma unroll 1
    for (int piece = warpgroup();; piece = kConsumers) {
      DqPiece dq;
      start_dq(dq, piece);
      wgmma_wait<0>();
      finish_dq(dq, slot, piece, piece == last);
      if (piece == last) break;
    }
  }

  FUSEDOPS_INLINE void start_dq(DqPiece& dq, int piece) {
    shared_.gradient_pipeline.wait_until_full(read_at_);
    const Descriptor d_scores(shared_address(shared_.gradients[read_at_.stage()]) +
                              dq_first_query(piece) / kBoxColumns * kKeyBoxBytes);
    const Descriptor k(keys(0) + dq_first_channel(piece) / kBoxColumns * kKeyBoxBytes);
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < kKeys; key += kWgmmaDepth) {
      wgmma<Config::kType, true, true>(dq, d_scores.at(key * kBoxRowBytes), k.at(key * kBoxRowBytes), key > 0);
    }
    wgmma_commit();
  }

  // Each warp sends its 16 rows out by itself, through a buffer of its own. Atomics from registers were 12% slower.
  FUSEDOPS_INLINE void finish_dq(DqPiece& dq, int slot, int piece, bool is_last) {
    pin(dq);
    if (is_last) {
      shared_.gradient_pipeline.release(read_at_);
      read_at_.advance();
    }
    float* sums = params_.terms.dq_sums + Index(slot) * kDqSlotFloats + warp_ * kDqWarpFloats +
                  (piece - warpgroup()) * kDqPieceFloats;
    if (lane_index() == 0) tma_wait_for_store_reads<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxColumns / 2; i += 4) {
      Vector<Dtype::kFloat32, 4>::round(dq + i).store(shared_.dq[warp_], dq_place(i));
    }
    fence_async_reads();
    __syncwarp();
    if (lane_index() == 0) bulk_add(sums, shared_address(shared_.dq[warp_]), sizeof(shared_.dq[0]));
  }

  template <int kBoxBytes>
  FUSEDOPS_INLINE void clear_foreign(void* two_tiles, int own_rows) {
    if (!Config::kPacked || own_rows >= kBoxBytes / kBoxRowBytes) return;
    clear_rows<kBoxBytes, kBoxes + kValueBoxes>(two_tiles, own_rows);
    fence_async_reads();
    named_sync(1 + warpgroup(), kWarpgroupSize);
  }

  const BackwardParams& params_;
  const AttentionProblem& problem_;
  Shared& shared_;
  const int warp_;
  u32 keys_;
  Cursor<kKeyStages> keys_at_;
  Cursor<kQueryStages> queries_at_;
  Cursor<kGradientStages> written_at_, read_at_;
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    fusedops_attention_backward_hopper(const __grid_constant__ HopperBackwardParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) {
    shared.key_pipeline.init(kConsumerWarps);
    shared.query_pipeline.init(kConsumerWarps * kWarpSize);
    shared.gradient_pipeline.init(kConsumerWarps, kConsumerWarps);
    fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupSize / kWarpSize) {
    shrink_registers<24>();
    if (warp == 0) Producer(params, shared).run();
  } else {
    grow_registers<240>();
    Consumer(params.common, shared, warp - kWarpgroupSize / kWarpSize).run();
  }
}

}  // namespace fusedops
