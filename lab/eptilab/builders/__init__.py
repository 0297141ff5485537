"""Builders of the roots, kernels, programs and images that the lab runs."""
