# What find_package(Nvfuser) reads. It defines:
#
#   nvfuser_codegen  the library and its headers
#   nvfuser_torch    torch's headers and libraries, which the executors need; absent if no torch is found
#
# find_package(Torch) does for the second too, but for a CUDA build of torch it needs a whole CUDA toolkit.
# Torch is looked for in NVFUSER_TORCH_ROOT, where find_package(Torch) found it, in CMAKE_PREFIX_PATH and beside nvfuser.

get_filename_component(_nvfuser_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET nvfuser_codegen)
  add_library(nvfuser_codegen SHARED IMPORTED)
  set_target_properties(nvfuser_codegen PROPERTIES
    IMPORTED_LOCATION "${_nvfuser_root}/lib/libnvfuser_codegen.so"
    IMPORTED_SONAME libnvfuser_codegen.so
    INTERFACE_COMPILE_FEATURES cxx_std_17
    INTERFACE_INCLUDE_DIRECTORIES "${_nvfuser_root}/include;${_nvfuser_root}/include/nvfuser"
    INTERFACE_LINK_LIBRARIES "${CMAKE_DL_LIBS}")
endif()

# torch.utils.cmake_prefix_path ends in share/cmake.
string(REGEX REPLACE "/share/cmake/?(;|$)" "\\1" _nvfuser_prefixes "${CMAKE_PREFIX_PATH}")
find_path(NVFUSER_TORCH_ROOT include/ATen/core/Tensor.h
  HINTS ${TORCH_INSTALL_PREFIX} ${_nvfuser_prefixes} "${_nvfuser_root}/../torch" NO_DEFAULT_PATH
  DOC "The folder that holds torch's include and lib")

if(NVFUSER_TORCH_ROOT AND NOT TARGET nvfuser_torch)
  set(_nvfuser_torch_config "${NVFUSER_TORCH_ROOT}/share/cmake/Torch/TorchConfig.cmake")
  set(_nvfuser_torch_settings "")
  if(EXISTS "${_nvfuser_torch_config}")
    file(STRINGS "${_nvfuser_torch_config}" _nvfuser_torch_settings REGEX "CXX11_ABI|CXX_STANDARD")
  endif()
  if(_nvfuser_torch_settings MATCHES "CXX11_ABI=0")
    set(Nvfuser_FOUND FALSE)
    set(Nvfuser_NOT_FOUND_MESSAGE
      "nvfuser needs _GLIBCXX_USE_CXX11_ABI=1, but the torch in ${NVFUSER_TORCH_ROOT} was built with 0")
    return()
  endif()

  add_library(nvfuser_torch INTERFACE IMPORTED)
  target_include_directories(nvfuser_torch INTERFACE
    "${NVFUSER_TORCH_ROOT}/include" "${NVFUSER_TORCH_ROOT}/include/torch/csrc/api/include")
  if(_nvfuser_torch_settings MATCHES "CXX_STANDARD ([0-9]+)")
    target_compile_features(nvfuser_torch INTERFACE "cxx_std_${CMAKE_MATCH_1}")
  endif()
  # Nothing calls into libtorch, but loading it brings torch's CUDA kernels.
  target_link_libraries(nvfuser_torch INTERFACE
    -Wl,--push-state,--no-as-needed "${NVFUSER_TORCH_ROOT}/lib/libtorch.so" -Wl,--pop-state
    "${NVFUSER_TORCH_ROOT}/lib/libtorch_cpu.so" "${NVFUSER_TORCH_ROOT}/lib/libc10.so")
  # The linker need not find the CUDA libraries that those load.
  target_link_options(nvfuser_torch INTERFACE LINKER:--allow-shlib-undefined)
endif()
