# The tests of the executors, built as a user's program is. test_wheel.py runs this.

cmake_minimum_required(VERSION 3.18)
project(executors_test LANGUAGES CXX)

find_package(Nvfuser REQUIRED)
find_package(Threads REQUIRED)

add_executable(executors_test executors_test.cpp ../cpp/harness.cpp)
target_compile_features(executors_test PRIVATE cxx_std_20)
target_link_libraries(executors_test PRIVATE nvfuser_codegen nvfuser_torch Threads::Threads)
