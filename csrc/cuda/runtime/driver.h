// The few calls that we make to the CUDA driver, declared here so that building needs no CUDA headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/library.h"

namespace fusedops::cuda {

using Context = struct OpaqueContext*;
using Library = struct OpaqueLibrary*;
using Executable = struct OpaqueExecutable*;  // a graph that is ready to launch
using Function = struct OpaqueKernel*;        // a CUkernel, which unlike a CUfunction is tied to no context

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  static const Driver& get();

  // Throws with the driver's own words unless `status` is success.
  void check(int status, const char* doing) const;

  void* library;
  int (*error_string)(int, const char**) = Symbol(library, "cuGetErrorString");
  int (*init)(unsigned) = Symbol(library, "cuInit");
  int (*get_version)(int*) = Symbol(library, "cuDriverGetVersion");
  int (*get_device)(int*, int) = Symbol(library, "cuDeviceGet");
  int (*get_attribute)(int*, int, int) = Symbol(library, "cuDeviceGetAttribute");
  int (*retain_primary_context)(Context*, int) = Symbol(library, "cuDevicePrimaryCtxRetain");
  int (*current_context)(Context*) = Symbol(library, "cuCtxGetCurrent");
  int (*push_context)(Context) = Symbol(library, "cuCtxPushCurrent_v2");
  int (*pop_context)(Context*) = Symbol(library, "cuCtxPopCurrent_v2");
  int (*context_device)(int*) = Symbol(library, "cuCtxGetDevice");
  int (*load_library)(Library*, const void*, int*, void**, unsigned, int*, void**,
                      unsigned) = Symbol(library, "cuLibraryLoadData");
  int (*get_function)(Function*, Library, const char*) = Symbol(library, "cuLibraryGetKernel");
  int (*set_attribute)(int, int, Function, int) = Symbol(library, "cuKernelSetAttribute");
  int (*launch)(const LaunchConfig*, Function, void**, void**) = Symbol(library, "cuLaunchKernelEx");
  int (*stream_context)(void*, Context*) = Symbol(library, "cuStreamGetCtx");
  int (*create_stream)(void**, unsigned) = Symbol(library, "cuStreamCreate");
  int (*destroy_stream)(void*) = Symbol(library, "cuStreamDestroy_v2");
  int (*capture_status)(void*, int*) = Symbol(library, "cuStreamIsCapturing");
  int (*exchange_capture_mode)(int*) = Symbol(library, "cuThreadExchangeStreamCaptureMode");
  int (*begin_capture)(void*, int) = Symbol(library, "cuStreamBeginCapture_v2");
  int (*end_capture)(void*, void**) = Symbol(library, "cuStreamEndCapture");
  int (*destroy_graph)(void*) = Symbol(library, "cuGraphDestroy");
  int (*instantiate)(Executable*, void*, unsigned long long) = Symbol(library, "cuGraphInstantiateWithFlags");
  int (*launch_graph)(Executable, void*) = Symbol(library, "cuGraphLaunch");
  int (*destroy_executable)(Executable) = Symbol(library, "cuGraphExecDestroy");
  int (*encode_tensor_map)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                           const uint32_t*, int, int, int, int) = Symbol(library, "cuTensorMapEncodeTiled");
};

// Values of the driver's enumerations, from cuda.h.
constexpr int kAttributeSms = 16, kAttributeMajor = 75, kAttributeMinor = 76, kAttributeSharedOptIn = 97;
constexpr int kFunctionMaxDynamicShared = 8, kLaunchCluster = 4, kLaunchEarly = 6;
constexpr int kStreamNonBlocking = 1, kCaptureRelaxed = 2;
constexpr int kMapUint16 = 1, kMapNoInterleave = 0, kMapSwizzle128 = 3, kMapPromote128 = 2, kMapFillZero = 0;

}  // namespace fusedops::cuda
