#include "driver/cache_eviction.h"
#include "driver/disk_cache.h"
#include "python/bindings.h"

namespace nvfuser::python {

void bind_disk_cache(py::module_& module) {
  module.def("cache_directory",
             [] { return py::module_::import("os").attr("fsdecode")(py::bytes(cache_directory().string())); });
  module.def("cache_contents", [] {
    const auto [kernels, debugging_files, records, bytes] = cache_contents(cache_directory());
    return std::tuple(kernels, debugging_files, records, bytes, cache_byte_limit());
  });
  module.def("clear_cache", [] { clear_cache(cache_directory()); });
}

}  // namespace nvfuser::python
