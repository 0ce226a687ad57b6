"""The public operators, which run cells over time, and the one driver that they all share."""
