#pragma once

namespace fusedops::ops {

// torch's setting for fp32 products on a GPU. With a torch that does not tell, this is true, which leaves those
// products to torch.
__attribute__((visibility("default"))) bool allows_tf32();

}  // namespace fusedops::ops
