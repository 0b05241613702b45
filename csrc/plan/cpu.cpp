#include "plan/cpu.h"

#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdlib>

#include "plan/geometry.h"

namespace im2col {

Index l1_cache_bytes() {
  constexpr Index kSmallest = 32 << 10;
#ifdef _SC_LEVEL1_DCACHE_SIZE
  return max(sysconf(_SC_LEVEL1_DCACHE_SIZE), kSmallest);
#else
  return kSmallest;
#endif
}

Index l2_cache_bytes() {
  constexpr Index kTypical = 1 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return clamp(reported, kTypical / 4, 2 * kTypical);
#endif
  return kTypical;
}

bool has_matrix_unit() {
#if defined(__x86_64__)
  constexpr unsigned kAmxBf16 = 1 << 22;
  unsigned eax, ebx, ecx, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return (edx & kAmxBf16) != 0;
#else
  return false;
#endif
}

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  // Asked directly, since clang before 18 has no name for AVX-VNNI.
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    const bool vnni = __builtin_cpu_supports("avx512vnni");
    if (vnni && (eax & bit_AVX512BF16)) names.emplace_back("avx512_bf16");
    if (vnni) names.emplace_back("avx512_vnni");
    names.emplace_back("avx512");
  }
  if (avx2 && (eax & bit_AVXVNNI)) names.emplace_back("avx2_vnni");
  if (avx2) names.emplace_back("avx2");
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.emplace_back("neon_dot");
#elif defined(__APPLE__)
  names.emplace_back("neon_dot");
#endif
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
