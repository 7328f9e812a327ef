"""The tasks that know no sensor, and what they share."""
