// Rotary embedding. Each piece of a row is read in full before it is written, so `out` may be `in`.
#pragma once

#include "common/rotary.h"
#include "cpu/convert.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

class RotaryRow {
 public:
  explicit RotaryRow(const RotaryProblem& problem) : problem_(problem) {}

  void rotate(const RotaryOperand& operand, unsigned row) {
    const unsigned outer = row / operand.sizes[2];
    at_[0] = outer / operand.sizes[1];
    at_[1] = outer % operand.sizes[1];
    at_[2] = row % operand.sizes[2];
    out_start_ = operand.out.offset(at_[0], at_[1], operand.cached ? problem_.slots[at_[2]] : at_[2]);
    pairs_ = operand.pairs;
    gain_ = {operand.gain.data, {0, 0, 0, 1}, operand.gain.dtype};
    if (gain_.dtype != Dtype::kNone) factor_ = normaliser(operand.in);

    for (int pair = turn_whole_vectors(operand); pair < pairs_; pair += kPairs) {
      const int count = lesser(kPairs, pairs_ - pair);
      read_pairs(x_, operand.in, pair, count);
      if (gain_.dtype != Dtype::kNone) {
        read_pairs(gains_, gain_, pair, count);
        for (int side = 0; side < 2; ++side) normalise(x_[side], gains_[side], count);
      }
      const int other = problem_.per_channel;  // with one entry a pair, both sides share the first row
      read_table(cos_, operand.cos, pair, count);
      read_table(sin_, operand.sin, pair, count);
      for (int i = 0; i < count; i += kLanes) {
        const Floats a = load(x_[0] + i), b = load(x_[1] + i);
        store(x_[0] + i, a * load(cos_[0] + i) - b * load(sin_[0] + i));
        store(x_[1] + i, b * load(cos_[other] + i) + a * load(sin_[other] + i));
      }
      write_pairs(operand.out, pair, count);
    }

    if (operand.in.data == operand.out.data) return;
    for (int channel = 2 * pairs_; channel < problem_.channels; channel += kPairs) {
      const int count = lesser(kPairs, problem_.channels - channel);
      read(flat_, operand.in, channel, count);
      if (gain_.dtype != Dtype::kNone) {
        read(gains_[0], gain_, channel, count);
        normalise(flat_, gains_[0], count);
      }
      write(operand.out, channel, flat_, count);
    }
  }

 private:
  static constexpr int kPairs = kPiece / 2;
  using Sides = float[2][kPairs];

  // The factor that brings the row's mean square to one.
  float normaliser(const Strided& in) {
    Floats squares = {};
    for (int channel = 0; channel < problem_.channels; channel += kPiece) {
      const int count = lesser(kPiece, problem_.channels - channel);
      read(flat_, in, channel, count);
      for (int i = 0; i < count; i += kLanes) {
        const Floats values = lane_numbers() < count - i ? load(flat_ + i) : Floats{};
        squares += values * values;
      }
    }
    return 1.0 / __builtin_sqrt(double(sum_of(squares)) / problem_.channels + problem_.eps);
  }

  Floats normalised(Floats values, Floats gain) const { return values * factor_ * (gain + problem_.gain_offset); }

  void normalise(float* values, const float* gain, int count) const {
    for (int i = 0; i < count; i += kLanes) store(values + i, normalised(load(values + i), load(gain + i)));
  }

  // The usual case needs no buffers: dense channels in two halves. Returns how many pairs it has turned.
  int turn_whole_vectors(const RotaryOperand& operand) const {
    const Strided* const tensors[] = {&operand.in, &gain_, &operand.cos, &operand.sin};
    if (problem_.interleaved || operand.out.strides[3] != 1) return 0;
    Index starts[4];
    for (int i = 0; i < 4; ++i) {
      if (tensors[i]->strides[3] != 1) return 0;
      starts[i] = tensors[i]->offset(at_[0], at_[1], at_[2]);
    }
    const auto at = [&](int i, int channel) {
      return load_as(tensors[i]->data, tensors[i]->dtype, starts[i] + channel);
    };
    const auto input = [&](int channel) {
      return gain_.dtype == Dtype::kNone ? at(0, channel) : normalised(at(0, channel), at(1, channel));
    };
    const int pairs = pairs_, other = problem_.per_channel ? pairs : 0;
    int pair = 0;
    for (; pair + kLanes <= pairs; pair += kLanes) {
      const Floats a = input(pair), b = input(pairs + pair);
      const Floats new_a = a * at(2, pair) - b * at(3, pair), new_b = b * at(2, other + pair) + a * at(3, other + pair);
      store_as(operand.out.data, operand.out.dtype, out_start_ + pair, new_a);
      store_as(operand.out.data, operand.out.dtype, out_start_ + pairs + pair, new_b);
    }
    return pair;
  }

  void read(float* values, const Strided& tensor, int channel, int count) const {
    gather(values, tensor.data, tensor.dtype, tensor.offset(at_[0], at_[1], at_[2], channel), tensor.strides[3], count);
  }

  void write(const Strided& tensor, int channel, const float* values, int count) const {
    scatter(tensor.data, tensor.dtype, out_start_ + channel * tensor.strides[3], tensor.strides[3], values, count);
  }

  void read_pairs(Sides& sides, const Strided& tensor, int pair, int count) {
    if (!problem_.interleaved) {
      read(sides[0], tensor, pair, count);
      return read(sides[1], tensor, pairs_ + pair, count);
    }
    read(flat_, tensor, 2 * pair, 2 * count);
    for (int i = 0; i < count; ++i) {
      sides[0][i] = flat_[2 * i];
      sides[1][i] = flat_[2 * i + 1];
    }
  }

  void read_table(Sides& sides, const Strided& table, int pair, int count) {
    problem_.per_channel ? read_pairs(sides, table, pair, count) : read(sides[0], table, pair, count);
  }

  void write_pairs(const Strided& tensor, int pair, int count) {
    if (!problem_.interleaved) {
      write(tensor, pair, x_[0], count);
      return write(tensor, pairs_ + pair, x_[1], count);
    }
    for (int i = 0; i < count; ++i) {
      flat_[2 * i] = x_[0][i];
      flat_[2 * i + 1] = x_[1][i];
    }
    write(tensor, 2 * pair, flat_, 2 * count);
  }

  const RotaryProblem& problem_;
  Index at_[3] = {}, out_start_ = 0;
  int pairs_ = 0;
  Strided gain_ = {};
  float factor_ = 1.f;
  alignas(Floats) Sides x_ = {}, cos_ = {}, sin_ = {}, gains_ = {};
  alignas(Floats) float flat_[kPiece] = {};
};

// fp32 halves of whole vectors, and nothing else to do. A head is so short that deciding for each would take longer.
inline bool is_plain(const RotaryProblem& problem, const RotaryOperand& operand) {
  const Strided* const tensors[] = {&operand.in, &operand.out, &operand.cos, &operand.sin};
  for (const Strided* tensor : tensors) {
    if (tensor->dtype != Dtype::kFloat32 || tensor->strides[3] != 1) return false;
  }
  return !problem.interleaved && !operand.cached && operand.gain.dtype == Dtype::kNone &&
         2 * operand.pairs == problem.channels && operand.pairs % kLanes == 0;
}

inline void rotate_plain(const RotaryProblem& problem, const RotaryOperand& operand, unsigned begin, unsigned end) {
  const unsigned inner = operand.sizes[2], middle = operand.sizes[1];
  const int pairs = operand.pairs, other = problem.per_channel ? pairs : 0;
  for (unsigned row = begin; row < end;) {
    const unsigned outer = row / inner, first = row % inner, count = lesser(inner - first, end - row);
    const auto start = [&](const Strided& tensor) {
      return static_cast<float*>(tensor.data) + tensor.offset(outer / middle, outer % middle, first);
    };
    const float *in = start(operand.in), *cos = start(operand.cos), *sin = start(operand.sin);
    float* out = start(operand.out);
    for (const unsigned last = row + count; row < last; ++row) {
      for (int i = 0; i < pairs; i += kLanes) {
        const Floats a = load(in + i), b = load(in + pairs + i);
        store(out + i, a * load(cos + i) - b * load(sin + i));
        store(out + pairs + i, b * load(cos + other + i) + a * load(sin + other + i));
      }
      in += operand.in.strides[2], out += operand.out.strides[2];
      cos += operand.cos.strides[2], sin += operand.sin.strides[2];
    }
  }
}

inline void rotary(const RotaryProblem& problem, Index begin, Index end) {
  RotaryRow worker(problem);
  for (const RotaryOperand& operand : problem.operands) {
    const Index first = greater<Index>(begin, 0), last = lesser(end, operand.rows());
    if (first < last && is_plain(problem, operand)) {
      rotate_plain(problem, operand, first, last);
    } else {
      for (Index row = first; row < last; ++row) worker.rotate(operand, row);
    }
    begin -= operand.rows();
    end -= operand.rows();
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
