#include "kernels.h"

const char *kernel_case(void) { return KERNEL_CASE; }
