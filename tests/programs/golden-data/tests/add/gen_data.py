from cases import write_cases

write_cases(lambda x: x + x)
