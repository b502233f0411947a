// What the choice of kernels needs to know about a GPU.
#pragma once

namespace fusedops::cuda {

struct Card {
  int capability;    // 10 * major + minor
  int arch;          // whose instructions the kernels may use: the capability, unless FUSEDOPS_ARCH lowers it
  int sms;           // streaming multiprocessors
  int shared_bytes;  // the most that one block can have
  bool launches_early = false;  // a kernel may start while the one before it ends: see ptx/launch.cuh

  bool has_wgmma() const { return arch == 90; }

  // The card at this index. Throws, saying why, if fusedops cannot run on it.
  static const Card& of_device(int index);

  // A typical card of this capability, for compiling without one. Throws likewise.
  static Card typical(int capability);
};

}  // namespace fusedops::cuda
