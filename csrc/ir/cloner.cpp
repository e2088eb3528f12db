#include "ir/cloner.h"

#include <cxxabi.h>

#include <cstdlib>

#include "ir/tensor_view.h"
#include "support/require.h"

namespace nvfuser {
namespace {

std::string name_of(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                    std::free);
  return name ? name.get() : type.name();
}

template <class... Pointers>
std::any clone_one_of(const IrCloner& cloner, const std::any& data) {
  std::any copy = data;
  const auto map = [&](auto* held) {
    if (held) *held = cloner.clone(*held);
    return held != nullptr;
  };
  if ((map(std::any_cast<Pointers>(&copy)) || ...)) return copy;
  const std::string type = name_of(data.type());
  NVF_REQUIRE(((type.find(name_of(typeid(Pointers))) == std::string::npos) && ...),
              "clone: a std::any hides the nodes in its {}; manage that by its own type, or pass a CloneFn", type);
  return copy;
}

template <class... Nodes>
std::any clone_pointer_to(const IrCloner& cloner, const std::any& data) {
  return clone_one_of<Nodes*..., const Nodes*...>(cloner, data);
}

}  // namespace

Statement* IrCloner::copyOf(const Statement* node) const {
  if (!node) return nullptr;
  const auto found = copies_.find(node);
  NVF_REQUIRE(found != copies_.end(), "clone: got a node that is not of the fusion that was copied");
  return found->second;
}

std::any IrCloner::cloneAny(const std::any& data) const {
  return clone_pointer_to<Statement, Expr, Val, TensorView, IterDomain>(*this, data);
}

}  // namespace nvfuser
