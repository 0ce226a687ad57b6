"""The loop over time as one primitive, and any step as machine code. It knows no cell."""
