#include "base/cpu_quirks.h"

#include <stdio.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { FAMILY_ZEN_1_AND_2 = 0x17, FAMILY_ZEN_3_AND_4 = 0x19 };

struct mesh_cpu_quirks mesh_cpu_quirks;
static char invalid_setting[64];

/* Returns the `cpu family` of /proc/cpuinfo for an AMD processor, and 0 for any other. */
static unsigned amd_family(void)
{
#ifdef __x86_64__
    /* __builtin_cpu_is would need libgcc, which the wheel's compiler does not have. */
    unsigned vendor, signature, unused;
    if (__get_cpuid(0, &unused, &vendor, &unused, &unused) && vendor == signature_AMD_ebx &&
        __get_cpuid(1, &signature, &unused, &unused, &unused))
        return (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
#endif
    return 0;
}

__attribute__((constructor)) static void detect_quirks(void)
{
    const char *setting = getenv("MESHRDMA_CPU_QUIRKS");
    if (!setting || !*setting) {
        unsigned family = amd_family();
        mesh_cpu_quirks.has_slow_rep_movsb = family == FAMILY_ZEN_3_AND_4;
        mesh_cpu_quirks.has_split_cache = family >= FAMILY_ZEN_1_AND_2;
    } else if (!strcmp(setting, "1")) {
        mesh_cpu_quirks = (struct mesh_cpu_quirks){true, true};
    } else if (strcmp(setting, "0")) {
        snprintf(invalid_setting, sizeof invalid_setting, "%s", setting);
    }
}

bool mesh_cpu_quirks_check(struct mesh_error *error)
{
    return !*invalid_setting ||
           mesh_fail(error, MESH_OTHER, "MESHRDMA_CPU_QUIRKS must be 0 or 1, not '%s'",
                     invalid_setting);
}
