"""The `.tflite` format: one form for a file's graphs, with its reader and its writer."""
