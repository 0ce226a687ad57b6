"""Loading: turns the graphs of a .tflite file into a pure JAX function with parameters."""
