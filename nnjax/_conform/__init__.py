"""Running AOSP's test cases against `nnjax.nnapi`."""
