const char *kernel_case(void);
