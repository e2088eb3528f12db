cmake_minimum_required(VERSION 3.26)
# The core has no hot loops for -O3 to repay its build time with.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")
endif()
project(nvfuser LANGUAGES CXX)

foreach(module Settings Summary Locating LocateTorch LocateCuda EmbedFiles FixedKernels StageHeaders)
  include(cmake/${module}.cmake)
endforeach()

set(generated "${PROJECT_BINARY_DIR}/generated")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
nvfuser_locate_torch("${generated}")
set(nvcc_command "")
set(architectures "")
if(USE_CUDA)
  nvfuser_locate_cuda("${generated}" nvcc)
  nvfuser_prepare_nvcc("${nvcc}")
else()
  nvfuser_note("CUDA" "none, since USE_CUDA is ${USE_CUDA}")
endif()
nvfuser_package_folders(pybind11 pybind11_package)
find_package(pybind11 3.0 CONFIG QUIET HINTS "${pybind11_package}")
if(NOT pybind11_FOUND)
  nvfuser_not_found("pybind11 3.0 or later" "Run `${Python_EXECUTABLE} -m pip install 'pybind11>=3'`."
    "the packages of that Python" ${CMAKE_PREFIX_PATH} ${CMAKE_SYSTEM_PREFIX_PATH})
endif()

add_library(nvfuser_settings INTERFACE)
target_compile_features(nvfuser_settings INTERFACE cxx_std_20)
target_include_directories(nvfuser_settings INTERFACE csrc)
target_include_directories(nvfuser_settings SYSTEM INTERFACE "${generated}")
target_compile_options(nvfuser_settings INTERFACE
  -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${NVFUSER_WERROR}>:-Werror>)
target_compile_definitions(nvfuser_settings INTERFACE $<$<BOOL:${NVFUSER_WERROR}>:_GLIBCXX_ASSERTIONS>)
if(NVFUSER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(nvfuser_settings INTERFACE ${sanitizers} -fno-omit-frame-pointer -g1)
  target_link_options(nvfuser_settings INTERFACE ${sanitizers})
endif()

# ---- the core: one shared library that sees neither Python nor torch

# A part of the device library may use only what comes before it.
set(device_library
  types hardware hopper conversions float8 float4 complex memory indexing arithmetic random reduction regroup average
  online scan mma matmul attention tasks pieces)
list(TRANSFORM device_library REPLACE ".+" "csrc/device/\\0.cuh")
nvfuser_embed_files("${generated}/device_library.inc" ${device_library})
nvfuser_embed_files("${generated}/emulator_prelude.inc"
  csrc/emulator/abi.h csrc/emulator/hardware_on_host.cuh csrc/emulator/hopper_on_host.cuh)

set(core_patterns support target index ir ops graph partition plan plan/families schedule kernel lower driver emulator
  runtime explain compiler executor upstream)
list(TRANSFORM core_patterns REPLACE ".+" "csrc/\\0/*.cpp")
file(GLOB core_sources CONFIGURE_DEPENDS ${core_patterns})
if(USE_CUDA)
  list(FILTER core_sources EXCLUDE REGEX "/driver/without_cuda.cpp$")
else()
  list(FILTER core_sources EXCLUDE REGEX "/driver/(gpu|gpu_[a-z]+|nvrtc_[a-z]+).cpp$")
endif()
find_package(Threads REQUIRED)
add_library(nvfuser_codegen SHARED ${core_sources} "${generated}/device_library.inc" "${generated}/emulator_prelude.inc")
target_link_libraries(nvfuser_codegen PRIVATE nvfuser_settings Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(nvfuser_codegen PRIVATE -fno-semantic-interposition -fno-plt -fvisibility-inlines-hidden)
# This spares a first call from looking up the core's own templates.
target_link_options(nvfuser_codegen PRIVATE LINKER:-Bsymbolic-functions)
nvfuser_add_fixed_kernel(nvfuser_codegen strided_copy types hardware)
set_source_files_properties(csrc/driver/fixed_kernels.cpp PROPERTIES
  COMPILE_DEFINITIONS "NVFUSER_ARCHITECTURES=\"${architectures}\"" SKIP_PRECOMPILE_HEADERS ON)
install(TARGETS nvfuser_codegen LIBRARY DESTINATION nvfuser/lib)

# ---- what C++ users build against

set(public_headers "${PROJECT_BINARY_DIR}/include/nvfuser")
install(CODE "
  cmake_policy(VERSION 3.26)
  include(\"${PROJECT_SOURCE_DIR}/cmake/StageHeaders.cmake\")
  nvfuser_stage_headers(\"${PROJECT_SOURCE_DIR}\" \"${public_headers}\" originals)")
install(DIRECTORY "${public_headers}" DESTINATION nvfuser/include MESSAGE_NEVER)
if(NOT PROJECT_IS_TOP_LEVEL)
  nvfuser_stage_headers("${PROJECT_SOURCE_DIR}" "${public_headers}" originals)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${originals})
  target_include_directories(nvfuser_codegen INTERFACE "${PROJECT_BINARY_DIR}/include" "${public_headers}")
  target_compile_features(nvfuser_codegen INTERFACE cxx_std_17)
  target_link_libraries(nvfuser_codegen INTERFACE ${CMAKE_DL_LIBS})
endif()
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
include(CMakePackageConfigHelpers)
write_basic_package_version_file("${generated}/NvfuserConfigVersion.cmake"
  VERSION "${version}" COMPATIBILITY SameMajorVersion)
install(FILES cmake/NvfuserConfig.cmake "${generated}/NvfuserConfigVersion.cmake"
  DESTINATION nvfuser/share/cmake/Nvfuser)

# ---- the Python module

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
set(module _C)
if(NOT PROJECT_IS_TOP_LEVEL)
  set(module nvfuser_python)  # the parent may have a _C of its own
endif()
pybind11_add_module(${module} NO_EXTRAS ${binding_sources})
target_link_libraries(${module} PRIVATE nvfuser_settings nvfuser_codegen)
set_target_properties(${module} PROPERTIES OUTPUT_NAME _C INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS ${module} LIBRARY DESTINATION nvfuser)

if(USE_PRECOMPILED_HEADERS)
  target_precompile_headers(nvfuser_codegen PRIVATE
    <algorithm> <complex> <functional> <map> <memory> <numeric> <optional> <ranges> <set> <span> <sstream>
    <unordered_map> <unordered_set> <variant> <vector> csrc/support/require.h)
  set_source_files_properties(csrc/support/fmt.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  target_precompile_headers(${module} PRIVATE csrc/python/bindings.h)
endif()

# For version(). In a file, so that a new commit recompiles nothing.
execute_process(COMMAND git --git-dir=.git rev-parse HEAD WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  OUTPUT_FILE "${generated}/revision.txt" ERROR_QUIET)
install(FILES "${generated}/revision.txt" DESTINATION nvfuser OPTIONAL)

if(BUILD_TEST)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

nvfuser_print_summary()
