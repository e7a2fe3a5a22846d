#include <stdio.h>

#include "kernels.h"

int main(void) { return printf("tuned %s\n", kernel_case()) < 0; }
