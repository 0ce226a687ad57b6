"""A step as buffers and stages, which every back end starts from. It knows no machine."""
