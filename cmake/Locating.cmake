# What finding Torch, CUDA and pybind11 have in common.

# Sets `result` to the folders of a Python package, without importing it.
function(nvfuser_package_folders package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; s = u.find_spec('${package}'); print(*s.submodule_search_locations if s else [], sep=';')"
    OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

# Sets `result` to the first of the remaining folders that holds `file`, or to nothing.
function(nvfuser_first_with file result)
  set(${result} "" PARENT_SCOPE)
  foreach(folder IN LISTS ARGN)
    if(EXISTS "${folder}/${file}")
      set(${result} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

function(nvfuser_not_found what remedy)
  list(REMOVE_DUPLICATES ARGN)
  list(JOIN ARGN "\n  " places)
  message(FATAL_ERROR "${what} was not found. ${remedy} Looked in:\n  ${places}")
endfunction()

# Only headers are needed: nothing links against torch or CUDA. They are copied into the build folder, because
# torch's include folder also holds another pybind11, and because a fixed path keeps compiler caches warm.
function(nvfuser_copy_headers from to)
  foreach(header IN LISTS ARGN)
    configure_file("${from}/${header}" "${to}/${header}" COPYONLY)
  endforeach()
endfunction()
