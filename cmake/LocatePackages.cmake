# Finds Torch, CUDA and pybind11 for the Python that the module is built for.
#
# Only headers are needed: nothing links against torch or CUDA. They are copied into the build folder, because
# torch's include folder also holds another pybind11, and because a fixed path keeps compiler caches warm.

# Sets `result` to the folders of a Python package, without importing it.
function(_nvfuser_package_folders package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; s = u.find_spec('${package}'); print(*s.submodule_search_locations if s else [], sep=';')"
    OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

function(_nvfuser_copy_headers from to)
  foreach(header IN LISTS ARGN)
    configure_file("${from}/${header}" "${to}/${header}" COPYONLY)
  endforeach()
endfunction()

# find_package(Torch) fails for a CUDA build of torch unless a whole toolkit is installed, so ask Python.
function(nvfuser_locate_torch destination)
  _nvfuser_package_folders(torch root)
  if(NOT EXISTS "${root}/version.py")
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch; run `pip install 'torch>=2.10'`")
  endif()
  file(STRINGS "${root}/version.py" line REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${line}")
  if(version VERSION_LESS 2.10)
    message(FATAL_ERROR "nvfuser needs torch 2.10 or later, but ${root} is ${version}")
  endif()
  file(GLOB fmt_headers RELATIVE "${root}/include" "${root}/include/fmt/*.h")
  if(NOT fmt_headers)
    message(FATAL_ERROR "${root}/include has no fmt headers; nvfuser needs a torch that was installed with its headers")
  endif()
  _nvfuser_copy_headers("${root}/include" "${destination}" ATen/dlpack.h ${fmt_headers})
  message(STATUS "Torch ${version}: ${root}")
endfunction()

function(nvfuser_locate_cuda destination)
  _nvfuser_package_folders(nvidia packages)
  set(roots $ENV{CUDA_HOME} $ENV{CUDA_PATH})
  foreach(package IN LISTS packages)
    list(APPEND roots "${package}/cu13" "${package}/cuda_runtime" "${package}/cuda_nvrtc")
  endforeach()
  list(APPEND roots /usr/local/cuda /opt/cuda /usr)
  foreach(header cuda.h nvrtc.h)
    unset(folder)
    find_path(folder ${header} PATHS ${roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
    if(NOT folder)
      list(JOIN roots ", " places)
      message(FATAL_ERROR "${header} was not found under ${places}. "
                          "Run `pip install nvidia-cuda-runtime nvidia-cuda-nvrtc`, or set CUDA_HOME.")
    endif()
    _nvfuser_copy_headers("${folder}" "${destination}" ${header})
    message(STATUS "CUDA's ${header}: ${folder}")
  endforeach()
endfunction()

macro(nvfuser_locate_pybind11)
  _nvfuser_package_folders(pybind11 pybind11_package)
  find_package(pybind11 3.0 CONFIG REQUIRED HINTS "${pybind11_package}")
endmacro()
