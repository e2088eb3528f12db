# The tests of the executors, built as a user's program is. test_wheel.py runs this.

cmake_minimum_required(VERSION 3.18)
project(executors_test LANGUAGES CXX)

find_package(Nvfuser ${EXPECTED_VERSION} EXACT REQUIRED)
find_package(Threads REQUIRED)

add_executable(executors_test executors_test.cpp gradients_test.cpp ../cpp/harness.cpp)
target_compile_features(executors_test PRIVATE cxx_std_20)
target_link_libraries(executors_test PRIVATE nvfuser_codegen nvfuser_torch Threads::Threads)

# Torch's CUDAGraph.h needs CUDA's headers: a toolkit's, or those that pip puts beside torch.
file(GLOB cuda_folders "${NVFUSER_TORCH_ROOT}/../nvidia/*/include")
list(APPEND cuda_folders
  "${NVFUSER_TORCH_ROOT}/../triton/backends/nvidia/include" "$ENV{CUDA_HOME}/include" /usr/local/cuda/include)
find_path(CUDA_RUNTIME_HEADERS cuda_runtime_api.h HINTS ${cuda_folders})
find_path(CUDA_CRT_HEADERS crt/host_defines.h HINTS ${cuda_folders})
set(torch_cuda "${NVFUSER_TORCH_ROOT}/lib/libtorch_cuda.so")
if(EXISTS "${torch_cuda}" AND CUDA_RUNTIME_HEADERS AND CUDA_CRT_HEADERS)
  add_executable(graph_capture_test EXCLUDE_FROM_ALL graph_capture_test.cpp ../cpp/harness.cpp)
  target_compile_features(graph_capture_test PRIVATE cxx_std_20)
  target_include_directories(graph_capture_test SYSTEM PRIVATE "${CUDA_RUNTIME_HEADERS}" "${CUDA_CRT_HEADERS}")
  target_link_libraries(graph_capture_test PRIVATE
    nvfuser_codegen nvfuser_torch "${torch_cuda}" "${NVFUSER_TORCH_ROOT}/lib/libc10_cuda.so")
endif()
