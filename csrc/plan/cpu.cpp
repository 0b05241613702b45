#include "plan/cpu.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "plan/geometry.h"

namespace im2col {

Index l2_cache_bytes() {
  constexpr Index kTypical = 1 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return clamp(reported, kTypical / 4, 2 * kTypical);
#endif
  return kTypical;
}

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.emplace_back("avx512");
  }
  if (avx2) names.emplace_back("avx2");
#elif defined(__aarch64__)
  names.emplace_back("neon");
#endif
  names.emplace_back("portable");
  return names;
}

std::string choose_instruction_set() {
  const std::vector<std::string> supported = supported_instruction_sets();
  const char* requested = std::getenv("TORCH_IM2COL_ISA");
  if (requested == nullptr || *requested == '\0') return supported.front();
  std::string choices;
  for (const std::string& name : supported) choices += (choices.empty() ? "" : ", ") + name;
  require(std::ranges::count(supported, requested) > 0, "TORCH_IM2COL_ISA is '", requested,
          "', but the choices on this CPU are: ", choices);
  return requested;
}

}  // namespace im2col
