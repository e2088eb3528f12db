// This file comes first when nvcc compiles a fixed kernel. Unlike NVRTC, nvcc cannot be told that every function is
// device code.
#define inline __device__ inline

// NVRTC has this built in.
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
