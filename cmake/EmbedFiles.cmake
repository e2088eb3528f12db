# Joins files into `output` as a list of chars, for a C++ array to #include. It runs again when they change.

if(CMAKE_SCRIPT_MODE_FILE)
  set(characters "")
  foreach(input IN LISTS INPUTS)
    file(READ "${input}" digits HEX)
    # A blank line follows each, since formatters strip the one that would end its last part.
    string(REGEX REPLACE "(..)" "'\\\\x\\1'," listed "${digits}0a")
    string(APPEND characters "${listed}\n")
  endforeach()
  file(WRITE "${OUTPUT}" "${characters}")
  return()
endif()

function(nvfuser_embed_files output)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/" REGEX "^[^/]" OUTPUT_VARIABLE inputs)
  add_custom_command(
    OUTPUT "${output}"
    COMMAND "${CMAKE_COMMAND}" "-DINPUTS=${inputs}" "-DOUTPUT=${output}" -P "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
    DEPENDS ${inputs} "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
    VERBATIM)
endfunction()
