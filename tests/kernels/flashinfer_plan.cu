// FlashInfer's host planner, for a card that is not there: it asks only for these attributes.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <cuda/cmath>

static int multiprocessors;

static cudaError_t attribute(int* value, cudaDeviceAttr which, int) {
  switch (which) {
    case cudaDevAttrMultiProcessorCount: *value = multiprocessors; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    default: *value = 227 << 10;  // shared memory
  }
  return cudaSuccess;
}

#define cudaDeviceGetAttribute attribute
#define cudaGetDevice(id) (*(id) = 0, cudaSuccess)
#define cudaMemcpyAsync(...) cudaSuccess  // both workspaces are the one buffer
#include <flashinfer/attention/scheduler.cuh>

// `sizes`: multiprocessors, most rows, slots, query heads, KV heads, head size, window.
// Writes the plan to `integers` and its layout to `info`; returns the float workspace's bytes.
extern "C" size_t plan(const int* sizes, int* query_start, int* kv_start, void* integers,
                       size_t bytes, int64_t* info) {
  multiprocessors = sizes[0];
  flashinfer::PrefillPlanInfo layout;
  size_t float_bytes, integer_bytes;
  flashinfer::PrefillPlanImpl<true>(float_bytes, integer_bytes, integers, size_t{1} << 40, integers,
                                    integers, bytes, layout, query_start, kv_start, sizes[1],
                                    sizes[2], sizes[3], sizes[4], sizes[5], sizes[5], 1, true, 2,
                                    sizes[6], -1, false, 0, 0, nullptr);
  const auto fields = layout.ToVector();
  std::copy(fields.begin(), fields.end(), info);
  return float_bytes;
}
