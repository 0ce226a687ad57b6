"""`nnjax check`: comparing the kernels with the scan on this machine, for results and speed."""
