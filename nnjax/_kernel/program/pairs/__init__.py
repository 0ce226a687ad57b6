"""Complex numbers and PRNG keys as pairs of plain arrays, which is how a kernel sees them."""
