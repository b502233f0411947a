// Low-rank adapters (LoRA): each adds scale * x a^T b^T to one weight's product.
#pragma once

#include "ops/layer.h"

namespace fusedops::ops {

// The arguments that end the schema of a product for the rewrite.
struct Adapters {
  static std::string schema();

  struct Adapter {
    OptionalTensor x;  // if it is not the layer's. Without `a`, it is scale * x a^T already.
    OptionalTensor a, b;
    double scale = 1.0;
  };

  Adapter each[kMaxSiblings];  // of the weights, in their order

  void take_from(Arguments& arguments) {
    for (Adapter& adapter : each) {
      for (OptionalTensor* tensor : {&adapter.x, &adapter.a, &adapter.b}) arguments.take(*tensor);
      arguments.take(adapter.scale);
    }
  }
};

// For a schema that ends in the arguments of `Quantised`, then these, and then any `later` ones.
void define_product(torch::stable::detail::StableLibrary& library, const std::string& start, const char* results,
                    const char* later = "");

// Checks the adapters, makes their first products, and gives the checked layers the second ones as terms. It may take
// the prologue's steps on x.
void add_adapters(const Call& call, Operand& x, std::vector<Layer>& layers, Prologue& prologue,
                  const Adapters& adapters);

}  // namespace fusedops::ops
