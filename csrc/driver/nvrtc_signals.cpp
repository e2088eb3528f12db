#include "driver/nvrtc_signals.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>

namespace nvfuser {

void keep_from_signals(void* library) {
  const link_map* loaded = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) return;
  std::map<int64_t, uintptr_t> table;
  for (const Elf64_Dyn* entry = loaded->l_ld; entry->d_tag != DT_NULL; ++entry) table[entry->d_tag] = entry->d_un.d_val;
  // NOLINTBEGIN(performance-no-int-to-ptr)
  // Some loaders relocate the table, and some do not.
  const auto address = [&](uintptr_t value) {
    return reinterpret_cast<void*>(value < loaded->l_addr ? loaded->l_addr + value : value);
  };
  const auto* symbols = static_cast<const Elf64_Sym*>(address(table[DT_SYMTAB]));
  const auto* names = static_cast<const char*>(address(table[DT_STRTAB]));
  const auto* imports = static_cast<const Elf64_Rela*>(address(table[DT_JMPREL]));
  for (const Elf64_Rela& import : std::span(imports, table[DT_PLTRELSZ] / sizeof(Elf64_Rela))) {
    if (std::string_view(names + symbols[ELF64_R_SYM(import.r_info)].st_name) != "signal") continue;
    const uintptr_t slot = loaded->l_addr + import.r_offset;
    if (mprotect(reinterpret_cast<void*>(slot - slot % getpagesize()), 1, PROT_READ | PROT_WRITE) != 0) return;
    *reinterpret_cast<sighandler_t (**)(int, sighandler_t)>(slot) = [](int, sighandler_t) { return SIG_DFL; };
  }
  // NOLINTEND(performance-no-int-to-ptr)
}

}  // namespace nvfuser
