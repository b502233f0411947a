// Running linear layers: on our own kernels where they take them, else as library products and one pass after.
#pragma once

#include <vector>

#include "common/linear.h"
#include "ops/quantised.h"

namespace fusedops::ops {

// x weight^T for two more matrices, which is added to a layer's product or to its `up`.
struct LayerTerm {
  Operand x, weight;
  bool is_up = false;
};

// y = activation(x weight^T + bias) * (x up_weight^T + up_bias) + residual
struct Layer {
  Operand weight, bias, up_weight, up_bias, residual;
  Activation activation = Activation::kNone;
  Operand before, up;       // if present, dense tensors in which the two products are kept for a backward pass
  Operand scale, up_scale;  // of weights in 8 bits
  std::vector<LayerTerm> terms;
};

// What x goes through before the layers: an RMSNorm if there is a gain, or if x is in 8 bits its scales.
struct Prologue {
  Operand gain;
  double eps = 0.0, gain_offset = 0.0;
  Operand scale = {};
  bool fast_sums = false;
};

// A plain layer for each weight that is present.
std::vector<Layer> siblings(const Tensor& weight0, const OptionalTensor& bias0, const OptionalTensor& weight1,
                            const OptionalTensor& bias1, const OptionalTensor& weight2, const OptionalTensor& bias2);

// The layer that gives the sum of each dy @ weight that is present, when it is run on the first dy. It checks them.
Layer summing_layer(const Call& call, std::initializer_list<std::pair<Operand, Operand>> products);

// Also gives each layer the activation, and its scales.
void check_layers(const Call& call, const Operand& x, std::vector<Layer>& layers, const std::string& activation,
                  const Quantised& quantised = {});

// For checked operands. Siblings, of which there are at most kMaxSiblings, have only a weight and a bias.
std::vector<Tensor> run_layers(const Call& call, const Operand& x, std::vector<Layer> layers,
                               const Prologue& prologue = {});

// The two steps of `run_layers`.
std::vector<Tensor> empty_results(const Call& call, const Operand& x, const std::vector<Layer>& layers);
void fill_results(const Call& call, Operand x, std::vector<Layer>& layers, const std::vector<Tensor>& results,
                  Prologue prologue = {});

// Whether one launch of a GPU's has filled the results. `complete` adds to what it is to do. A norm that it cannot take
// in runs by itself either way: `x` is then its result, and the gain is gone. So do the scales of a few rows.
bool try_own_kernel(const Call& call, Operand& x, std::vector<Layer>& layers, const std::vector<Tensor>& results,
                    Prologue& prologue, const std::function<void(LinearGroup&)>& complete = {});

// Each takes one of the prologue's steps, which is then gone, and says whether there was one.
bool normalise(const Call& call, Operand& x, Prologue& prologue);
bool widen(const Call& call, Operand& matrix, Operand& scale);

// `norm` with the scales of x.
Prologue checked_prologue(const Call& call, const Operand& x, Prologue norm, const Quantised& quantised);

EpilogueProblem epilogue_of(const Call& call, Layer& layer, Operand y);
void run_epilogue(const Call& call, const EpilogueProblem& problem);

// Moves the start on by so many elements. An absent operand stays absent.
inline void skip(Rows& rows, Index elements) {
  if (rows.data != nullptr) rows.data = static_cast<char*>(rows.data) + elements * size_of(rows.dtype);
}

Operand transposed(const Operand& matrix);
Operand as_matrix(const Call& call, Operand x);

Activation activation_named(const Call& call, const std::string& name);

}  // namespace fusedops::ops
