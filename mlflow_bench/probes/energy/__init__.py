"""Energy sensors, the choice among them, and mean power over a window of their readings."""
