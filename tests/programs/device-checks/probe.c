/* Reports the threads that it gets, the cores that it may use, and its device. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int default_threads = omp_get_max_threads(), wanted = default_threads, threads = 0;
    char device[100] = "none";
    for (int i = 1; i < argc; i++) {
        sscanf(argv[i], "--kokkos-num-threads=%d", &wanted);
        sscanf(argv[i], "--kokkos-device-id=%99s", device);
    }
#pragma omp parallel num_threads(wanted) reduction(+ : threads)
    threads++;
    const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    printf("threads %d\ndefault %d\ncores %d\n", threads, default_threads, omp_get_num_procs());
    printf("device %s\nvisible %s\n", device, visible ? visible : "all");
    return 0;
}
