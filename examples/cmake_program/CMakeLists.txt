# prefixes=$(python -c 'import nvfuser, torch; print(nvfuser.utils.cmake_prefix_path, torch.utils.cmake_prefix_path, sep=";")')
# cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefixes"
# cmake --build build && build/rms_norm

cmake_minimum_required(VERSION 3.18)
project(rms_norm LANGUAGES CXX)

find_package(Nvfuser REQUIRED)

add_executable(rms_norm main.cpp)
target_link_libraries(rms_norm PRIVATE nvfuser_codegen nvfuser_torch)
