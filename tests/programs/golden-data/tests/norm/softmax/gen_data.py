import numpy as np
from cases import write_cases

write_cases(lambda x: np.exp(x) / np.exp(x).sum())
