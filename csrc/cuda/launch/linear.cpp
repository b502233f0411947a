// Which kernel makes a group of products, if not the library.
#include <algorithm>
#include <set>
#include <tuple>

#include "cuda/launch/alignment.h"
#include "cuda/launch/few_rows.h"
#include "cuda/launch/launch.h"
#include "cuda/launch/linear_float32.h"
#include "cuda/launch/linear_hopper.h"

namespace fusedops::cuda {
namespace {

bool reads_whole_runs(const LinearProblem& problem) {
  return is_aligned(problem.x, kWidestAccess) && is_aligned(problem.weight, kWidestAccess) &&
         is_aligned(problem.up_weight, kWidestAccess);
}

// One kernel reads all the weights, and those in 8 bits only along their inputs.
bool has_readable_weights(const LinearGroup& group) {
  const LinearProblem& first = group.parts[0];
  return all_parts(group, [&](const LinearProblem& part) {
    return part.weight.dtype == first.weight.dtype && part.weight_transposed == first.weight_transposed &&
           (!part.is_gated() || part.up_weight.dtype == part.weight.dtype) &&
           (!is_byte(part.weight.dtype) || (!part.weight_transposed && part.depth % kFloat8Step == 0));
  });
}

// A tile holds whole heads, and a lane both channels of each pair.
bool can_rotate(const HeadRotation& rotation, Dtype dtype) {
  const Index strides = rotation.sample_stride | rotation.token_stride;
  return std::count(kRotatedHeadDims.begin(), kRotatedHeadDims.end(), rotation.head_dim) > 0 &&
         is_aligned(rotation.cos, dtype, strides, kWidestRun) && is_aligned(rotation.sin, dtype, strides, kWidestRun) &&
         is_aligned(rotation.gains[0], dtype, 0, 2) && is_aligned(rotation.gains[1], dtype, 0, 2);
}

enum class Product { kLibrary, kFewRows, kTiled, kFloat32 };

// Past 16 rows the tiled kernel is the faster, where it takes the group at all. It cannot write caches, and is still
// the faster with a rotary after it.
Product product_for(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  const Dtype dtype = problem.epilogue.y.dtype;
  if (!has_readable_weights(group)) return Product::kLibrary;
  if (dtype == Dtype::kFloat32) return suits_float32(group, card) ? Product::kFloat32 : Product::kLibrary;
  if (problem.depth == 0 || !all_parts(group, reads_whole_runs) ||
      (group.rotation.head_dim > 0 && !can_rotate(group.rotation, dtype))) {
    return Product::kLibrary;
  }
  const bool has_few_rows = suits_few_rows(group, card);
  if (has_few_rows && problem.epilogue.rows <= FewRowsParams::kMaxRows) return Product::kFewRows;
  if (suits_tiles(group, card)) return group.caches.slots == nullptr ? Product::kTiled : Product::kLibrary;
  return has_few_rows ? Product::kFewRows : Product::kLibrary;
}

// Whether this thread has not yet met such a layer, whatever its rows. Listing the relatives costs more than a launch.
bool is_new_layer(const LinearGroup& group, const Card& card) {
  thread_local std::set<std::tuple<const Card*, Dtype, Dtype, Dtype, Dtype, Activation, int, int, int, int, bool, bool>>
      seen;
  const LinearProblem& first = group.parts[0];
  const EpilogueProblem& after = first.epilogue;
  return seen
      .insert({&card, first.weight.dtype, first.up_weight.dtype, after.bias.dtype, after.residual.dtype,
               after.activation, first.depth, group.tiles(1), group.rotation.head_dim, group.term_count,
               first.weight_transposed, after.keeps()})
      .second;
}

// As the ops hand them over for many rows.
void narrow_terms(LinearGroup& group) {
  for (Term& term : group.terms) term.x = term.weight = {nullptr, 0, group.parts[0].epilogue.y.dtype};
}

// What serves these weights at any number of rows, on our GEMMs or after the library's.
std::vector<Variant> relatives_of(LinearGroup group, const Card& card) {
  std::vector<Variant> variants;
  for (Index rows = 1; rows <= 1 << 20; rows += rows / 4 + 1) {
    for (LinearProblem& part : group.parts) part.epilogue.rows = rows;
    if (rows > FewRowsParams::kMaxRows) narrow_terms(group);
    if (!takes_linear(group, card)) group.gain = {};
    if (!takes_linear(group, card) && group.caches.slots != nullptr) group.caches = {}, group.rotation = {};
    EpilogueProblem after = group.parts[0].epilogue;
    after.bias = {};
    if (group.parts[0].is_gated()) after.up = after.y;
    const Product product = product_for(group, card);
    if (product == Product::kLibrary) {
      if (after.has_work()) variants.push_back(epilogue_variant(after));
    } else if (product != Product::kTiled || is_one_wave(group, card)) {
      variants.push_back(linear_variant(group, card));
    } else {  // a tile that wins only between two of these numbers of rows must be built too
      for (const LinearTile tile : possible_tiles(group, card)) variants.push_back(tiled_variant(group, tile));
    }
  }
  return variants;
}

}  // namespace

bool takes_linear(const LinearGroup& group, const Card& card) { return product_for(group, card) != Product::kLibrary; }

Variant linear_variant(const LinearGroup& group, const Card& card) {
  const Product product = product_for(group, card);
  if (product == Product::kFloat32) return float32_variant(group, card);
  return product == Product::kFewRows ? few_rows_variant(group, card) : tiled_variant(group, tile_for(group, card));
}

bool try_linear(const LinearGroup& group, const Stream& stream) {
  const auto relatives = [&] { return relatives_of(group, stream.card()); };
  const Product product = product_for(group, stream.card());
  if (product == Product::kLibrary) {
    if (is_new_layer(group, stream.card())) stream.load(relatives());
    return false;
  }
  const auto launch = product == Product::kFloat32   ? launch_float32
                      : product == Product::kFewRows ? launch_few_rows
                                                     : launch_tiled;
  launch(group, stream, relatives);
  return true;
}

}  // namespace fusedops::cuda
