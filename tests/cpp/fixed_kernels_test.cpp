#include "driver/fixed_kernels.h"

#include "driver/device.h"
#include "float_host.h"
#include "harness.h"

namespace nvfuser {
namespace {

class ChoosyDevice final : public Device {
 public:
  explicit ChoosyDevice(bool takes_fatbins) : Device(0, Target::named("sm_90")), takes_fatbins_(takes_fatbins) {}

  std::string image_of_the_copy() {
    const kir::PrintedKernel printed{strided_copy_kernel().name, std::string(strided_copy_kernel().text)};
    testing::FloatHost host;
    return kernels_for(std::array{&printed}, host)[0]->binary.image;
  }

 protected:
  Compiler compiler(DebugInfo /*debug*/) const override {
    return {[] { return "a test's"; },
            [](const Source& source, const IsAbandoned&) { return Binary{"compiled " + source.name}; }};
  }
  Launcher load_embedded(const std::string& /*name*/, std::string_view fatbin, Binary& binary) const override {
    if (!takes_fatbins_) return nullptr;
    binary.image = fatbin;
    return [](const kir::LaunchShape&, int64_t, void**, Stream) {};
  }

 private:
  bool takes_fatbins_;
};

TEST(an_embedded_kernel_is_compiled_only_if_it_cannot_be_loaded) {
  const std::string start = embedded_architectures().empty() ? "compiled" : "\x50\xed\x55\xba";
  CHECK(ChoosyDevice(true).image_of_the_copy().starts_with(start));
  CHECK(ChoosyDevice(false).image_of_the_copy() == "compiled strided_copy");
}

}  // namespace
}  // namespace nvfuser
