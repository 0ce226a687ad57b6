"""A step as buffers and stages. Every back end starts from this machine-independent form."""
