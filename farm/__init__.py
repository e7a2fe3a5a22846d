"""A build farm for Huawei Ascend (CANN) operator kernels."""

__version__ = "0.3.0"
