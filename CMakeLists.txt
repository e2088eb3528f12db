cmake_minimum_required(VERSION 3.26)
# The core has no hot loops for -O3 to repay its build time with.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")
project(nvfuser LANGUAGES CXX)

option(BUILD_TEST "Build the C++ tests" OFF)
option(NVFUSER_WERROR "Treat compiler warnings as errors, and check the indices of containers" OFF)
option(NVFUSER_SANITIZE "Build with the address and undefined-behaviour sanitizers, and stop at the first fault" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(LocatePackages)
include(EmbedFiles)

set(generated "${PROJECT_BINARY_DIR}/generated")
nvfuser_locate_torch("${generated}")
nvfuser_locate_cuda("${generated}")
nvfuser_locate_pybind11()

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
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# ---- the core: one shared library that sees neither Python nor torch

# A part of the device library may use only what comes before it.
set(device_library
  types hardware conversions float8 complex memory indexing arithmetic random reduction regroup online scan)
list(TRANSFORM device_library REPLACE ".+" "csrc/device/\\0.cuh")
nvfuser_embed_files("${generated}/device_library.inc" ${device_library})
nvfuser_embed_files("${generated}/emulator_prelude.inc" csrc/emulator/abi.h csrc/emulator/hardware_twin.cuh)

set(core_patterns ir index ops passes plan schedule kernel runtime emulator executors)
list(TRANSFORM core_patterns REPLACE ".+" "csrc/\\0/*.cpp")
file(GLOB core_sources CONFIGURE_DEPENDS ${core_patterns})
find_package(Threads REQUIRED)
add_library(nvfuser_codegen SHARED ${core_sources} "${generated}/device_library.inc" "${generated}/emulator_prelude.inc")
target_link_libraries(nvfuser_codegen PUBLIC nvfuser_settings PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(nvfuser_codegen PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
install(TARGETS nvfuser_codegen LIBRARY DESTINATION nvfuser/lib)

# ---- what C++ users build against

install(CODE "
  cmake_policy(VERSION 3.26)
  include(\"${PROJECT_SOURCE_DIR}/cmake/InstallHeaders.cmake\")
  nvfuser_install_headers(\"${PROJECT_SOURCE_DIR}\" \"${PROJECT_BINARY_DIR}/public_headers\"
    \"\${CMAKE_INSTALL_PREFIX}/nvfuser/include/nvfuser\" ops/all_ops.h)")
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
pybind11_add_module(_C NO_EXTRAS ${binding_sources})
target_link_libraries(_C PRIVATE nvfuser_codegen)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _C LIBRARY DESTINATION nvfuser)

# For version(). In a file, so that a new commit recompiles nothing.
execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  OUTPUT_FILE "${generated}/revision.txt" ERROR_QUIET)
install(FILES "${generated}/revision.txt" DESTINATION nvfuser OPTIONAL)

if(BUILD_TEST)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
