"""The kernels against the scan on this machine, for agreement and for speed."""
