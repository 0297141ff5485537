"""Predict the verdicts of running guests on hosts that have nothing of EPTI."""
