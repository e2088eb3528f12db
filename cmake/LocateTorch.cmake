# Finds the DLPack and fmt headers that come with torch.
# find_package(Torch) is no use here: for a CUDA build of torch it fails unless a whole toolkit is installed.

function(_nvfuser_torch_version headers result)
  set(version "")
  if(EXISTS "${headers}/torch/headeronly/version.h")
    file(STRINGS "${headers}/torch/headeronly/version.h" version REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
    string(REGEX MATCHALL "[0-9]+" version "${version}")
    list(JOIN version "." version)
  endif()
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

function(nvfuser_locate_torch destination)
  file(TO_CMAKE_PATH "$ENV{CMAKE_PREFIX_PATH}" prefixes)
  # torch.utils.cmake_prefix_path ends in share/cmake.
  string(REGEX REPLACE "/share/cmake/?(;|$)" "\\1" prefixes "${CMAKE_PREFIX_PATH};${prefixes}")
  nvfuser_package_folders(torch package)
  cmake_path(GET Python_EXECUTABLE PARENT_PATH programs)
  # A parent project that has found Torch sets TORCH_INSTALL_PREFIX. conda keeps headers in the environment's folder.
  set(folders ${TORCH_INSTALL_PREFIX} ${prefixes} ${package} "${programs}/..")
  list(TRANSFORM folders APPEND /include)
  if(Torch_SOURCE_DIR)  # a parent project builds it
    list(PREPEND folders "${Torch_SOURCE_DIR}/aten/src" "${Torch_SOURCE_DIR}/third_party/fmt/include")
  endif()

  nvfuser_first_with(ATen/dlpack.h headers ${folders})
  if(NOT headers)
    nvfuser_not_found("Torch's ATen/dlpack.h"
      "Run `${Python_EXECUTABLE} -m pip install 'torch>=2.10'`, or add torch's folder to CMAKE_PREFIX_PATH." ${folders})
  endif()
  _nvfuser_torch_version("${headers}" version)
  file(STRINGS "${headers}/ATen/dlpack.h" exchange_table REGEX "DLPackExchangeAPI")
  if(NOT exchange_table OR (version AND version VERSION_LESS 2.10))
    message(FATAL_ERROR "nvfuser needs torch 2.10 or later, but the one in ${headers} is older")
  endif()
  nvfuser_copy_headers("${headers}" "${destination}" ATen/dlpack.h)
  string(JOIN ", " found ${version} "${headers}")
  nvfuser_note("Torch" "${found}")

  list(PREPEND folders "${headers}")
  list(APPEND folders /usr/local/include /usr/include)
  nvfuser_first_with(fmt/base.h headers ${folders})  # older releases lack this file
  if(NOT headers)
    nvfuser_not_found("fmt 11 or later, which most builds of torch include,"
      "Run `conda install fmt`, or add the folder that holds include/fmt to CMAKE_PREFIX_PATH." ${folders})
  endif()
  file(GLOB fmt_headers RELATIVE "${headers}" "${headers}/fmt/*.h")
  nvfuser_copy_headers("${headers}" "${destination}" ${fmt_headers})
  nvfuser_note("fmt" "${headers}")
endfunction()
