"""A libcuda.so.1 with one GPU that does no work. Like a real driver, it lacks the functions of later releases."""

import subprocess

CUDA_VERSIONS = {470: 11040, 535: 12020, 540: 12060, 570: 12080, 580: 13000}
SOURCE = """
#include <string.h>
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
static int count(int *gpus) { *gpus = 1; return 0; }
static int name(char *text) { strcpy(text, "Mock GPU"); return 0; }
static int attribute(int *value, int which) { *value = which == 75 ? 8 : 6; return 0; }
static int succeed(void) { return 0; }
int cuGetProcAddress_v2(const char *symbol, void **function, int needed, long flags, int *status) {
    if (status) *status = needed > VERSION ? 2 : 0;
    *function = needed > VERSION ? 0
        : !strcmp(symbol, "cuDriverGetVersion") ? (void *) cuDriverGetVersion
        : !strcmp(symbol, "cuGetProcAddress") ? (void *) cuGetProcAddress_v2
        : !strcmp(symbol, "cuDeviceGetCount") ? (void *) count
        : !strcmp(symbol, "cuDeviceGetName") ? (void *) name
        : !strcmp(symbol, "cuDeviceGetAttribute") ? (void *) attribute : (void *) succeed;
    return 0;
}
"""


def build_driver(release, folder):
    """Write the library of this driver release into the folder, and return its path."""
    library = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-DVERSION={CUDA_VERSIONS[release]}", "-o", library]
    subprocess.run([*command, "-Wl,-soname,libcuda.so.1"], input=SOURCE.encode(), check=True)
    return library
