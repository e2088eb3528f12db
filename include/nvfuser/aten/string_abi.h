#pragma once

// Strings cross into the library, so all must agree on their layout. Every torch since 2.7 has the C++11 one.

#include <string>

#if defined(_GLIBCXX_USE_CXX11_ABI) && !_GLIBCXX_USE_CXX11_ABI
#error "nvfuser needs _GLIBCXX_USE_CXX11_ABI=1, but it is 0: use a torch and compiler flags with libstdc++'s C++11 ABI"
#endif
