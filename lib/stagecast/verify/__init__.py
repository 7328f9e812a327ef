"""Measuring how far backends differ, and judging the measurements. The two never share a job."""
